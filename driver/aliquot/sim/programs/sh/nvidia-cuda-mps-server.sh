# Takes its own memory on each GPU, and lives until the daemon closes its standard input.

start
umask 0
[ ! -e "$FAULTS/servers-exit" ] && [ ! -e "$FAULTS/driver-removed" ] && [ $# -gt 0 ] || exit 1
for uuid; do
	find_gpu "$uuid" && [ "$G_MIG" = 0 ] && gpu_answers || exit 1
	lock_gpu
	read_ledger -
	admits_context && [ $((USED + SERVER_MIB)) -le "$G_USABLE" ] && record server "$SERVER_MIB" - 0 /
	recorded=$?
	unlock_gpu
	[ $recorded = 0 ] || exit 1
done
echo ready
read -r _
rm -f "$LIVE"/procs/*/"$ME".*
