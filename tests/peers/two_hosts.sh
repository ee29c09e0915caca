#!/bin/bash
# Runs and trains models across two network namespaces, which Open MPI takes for two hosts. Not part
# of the tests: it needs root.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
bin=${TPKIT_BIN:-$root/build/bin}
work=$(mktemp -d)
trap 'ip netns del "tpkit$$-1"; ip netns del "tpkit$$-2"; rm -r "$work"' EXIT

for host in 1 2; do ip netns add "tpkit$$-$host"; done
ip -n "tpkit$$-1" link add wire type veth peer name wire netns "tpkit$$-2"
for host in 1 2; do
  ip -n "tpkit$$-$host" addr add "192.0.2.$host/24" dev wire
  for link in lo wire; do ip -n "tpkit$$-$host" link set "$link" up; done
done

# Stands in for ssh: the address says which namespace to enter.
cat >"$work/enter" <<END
#!/bin/bash
host=\${1##*.}
exec ip netns exec tpkit$$-\$host unshare --uts sh -c "hostname host\$host; \${*:2}"
END
chmod +x "$work/enter"

on_both() {
  ip netns exec "tpkit$$-1" mpirun --allow-run-as-root --bind-to none --host 192.0.2.1:2,192.0.2.2:2 \
    --mca plm_rsh_agent "$work/enter" --mca pml ob1 --mca btl self,vader,tcp \
    --mca oob_tcp_if_include wire --mca btl_tcp_if_include wire -n 4 "$@"
}

(($(on_both hostname | sort -u | wc -l) == 2))
on_both "$bin/tpkit" run --mesh tp=2,sp=2 --tokens 2000 --check
# With few tokens nothing overlaps, so tp's payload goes through each host's shared memory.
on_both "$bin/tpkit" run --mesh tp=2,sp=2 --tokens 200 --check
llama=$root/tests/fixtures/llama_tied
train=("$bin/tpkit" train "$llama" --input "$llama/training_case.safetensors" --steps 3 --mesh "fsdp=2,pp=2")
on_both "${train[@]}" --output "$work/hosts"
"${train[@]}" --output "$work/threads" >/dev/null
cmp "$work/hosts" "$work/threads"
echo "two hosts give the one-rank answer, and train as threads do to the bit"
