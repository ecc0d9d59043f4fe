# Who holds memory on a GPU: one file a process, named PID.START.KIND.MIB.INSTANCE.BUSY and
# holding its cgroup. An entry counts only while its process lives, so SIGKILL frees it too.

# contender -lt|-gt is true if a live process with a lower, or a higher, PID has its flag up.
contender() {
	for _flag in "$LIVE/locks/$G_PCI"/*.*; do
		_other=${_flag##*/}
		[ -e "$_flag" ] && test "${_other%.*}" "$1" "$PID" || continue
		alive "$_other" && return 0
		rm -f "$_flag"
	done
	return 1
}

# Burns' one-bit mutual exclusion. Unlike a lock file, a dead holder's flag is safe to remove.
# Each pause is a process, so waiters back off, and by their PIDs fall out of step.
lock_gpu() {
	FLAG=$LIVE/locks/$G_PCI/$ME _pause=$((20 + PID % 11))
	while :; do
		if ! contender -lt; then
			: >"$FLAG"
			contender -lt || break
			rm -f "$FLAG"
		fi
		_padded=$((1000 + _pause))
		sleep "0.${_padded#1}"
		[ "$_pause" -ge 500 ] || _pause=$((_pause * 2))
	done
	while contender -gt; do sleep 0.01; done
}

unlock_gpu() {
	rm -f "$FLAG"
	FLAG=''
}

# read_ledger INSTANCE sets USED, CONTEXTS (those outside MPS) and HOLDERS (words ID:MIB:CGROUP).
read_ledger() {
	USED=0 CONTEXTS=0 HOLDERS=''
	for _entry in "$LIVE/procs/$G_PCI"/*.*; do
		[ -e "$_entry" ] || continue
		_wanted=$1 IFS=.
		set -- ${_entry##*/}
		unset IFS
		if ! alive "$1.$2"; then
			rm -f "$_entry" "$LIVE/wake/$1.$2"
		elif [ "$5" = "$_wanted" ] && { read -r _cgroup <"$_entry"; } 2>/dev/null; then
			USED=$((USED + $4))
			[ "$3" = client ] || CONTEXTS=$((CONTEXTS + 1))
			HOLDERS="$HOLDERS $1.$2:$4:$_cgroup"
		fi
		set -- "$_wanted"
	done
}

# record KIND MIB INSTANCE BUSY CGROUP
record() {
	printf '%s\n' "$5" >"$LIVE/procs/$G_PCI/$ME.$1.$2.$3.$4"
}

# True if the compute mode admits one more context.
admits_context() {
	case $G_MODE in
	PROHIBITED) return 1 ;;
	EXCLUSIVE_PROCESS) [ "$CONTEXTS" -eq 0 ] ;;
	esac
}

# cgroup_usage CGROUP sets CHARGED to the MiB held in and below it.
cgroup_usage() {
	CHARGED=0
	for _holder in $HOLDERS; do
		_holder=${_holder#*:}
		case ${_holder#*:} in "$1" | "$1"/*) CHARGED=$((CHARGED + ${_holder%%:*})) ;; esac
	done
}

# own_limit CGROUP sets SOFT and HARD if that very cgroup has limits.
own_limit() {
	{ read -r SOFT HARD <"$STATE/limits$1/$G_PCI"; } 2>/dev/null
}

# As own_limit, for a leaf, which may have come by a dead cgroup's limits.
leaf_limit() {
	own_limit "$1" && return 0
	[ "$1" != / ] && { read -r SOFT HARD <"$FAULTS/stale-limit"; } 2>/dev/null
}
