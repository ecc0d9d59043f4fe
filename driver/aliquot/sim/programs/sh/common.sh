# Opens every shell stand-in. Only tools that busybox has are used, so there is no flock.
# ROOT, the simulated host's tree, is set by the builder.

start() {
	PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
	if [ -d /.aliquot-sim/state ]; then
		CONTAINED=1 BASE=/.aliquot-sim PROC=/.aliquot-sim/proc DEV=/dev
	else
		CONTAINED='' BASE=$ROOT PROC=/proc DEV=$ROOT/driver-root/dev
	fi
	STATE=$BASE/state LIVE=$BASE/live FAULTS=$BASE/state/faults
	. "$STATE/settings"
	process_stat self
	PID=$STAT_PID ME=$STAT_PID.$STAT_START
	FLAG='' WAKE='' WATCHER=''
}

# die STATUS MESSAGE
die() {
	printf '%s\n' "$2" >&2
	exit "$1"
}

is_number() {
	case $1 in '' | *[!0-9]* | 0?* | ?????????????*) return 1 ;; esac
}

# has_word WORD LIST
has_word() {
	case " $2 " in *" $1 "*) return 0 ;; esac
	return 1
}

process_stat() {
	{ read -r _stat <"$PROC/$1/stat"; } 2>/dev/null || return 1
	STAT_PID=${_stat%% *}
	set -- ${_stat##*) }
	STAT_STATE=$1 STAT_PARENT=$2 STAT_START=${20}
}

# alive PID.START: the start time tells a process from a later one with its PID.
alive() {
	[ "${1#*.}" = 0 ] && return 0
	process_stat "${1%.*}" && [ "$STAT_START" = "${1#*.}" ] && [ "$STAT_STATE" != Z ]
}

# Sets UNIFIED to the cgroup v2 path of a process.
unified_cgroup() {
	UNIFIED=/
	while read -r _line; do
		case $_line in 0::*) UNIFIED=${_line#0::} ;; esac
	done <"$PROC/$1/cgroup"
}

# find_gpu INDEX|UUID sets the G_ variables.
find_gpu() {
	while read -r G_INDEX G_MINOR G_UUID G_PCI G_TOTAL G_USABLE G_MODE G_PERSISTENT G_MIG G_NAME; do
		if [ "$1" = "$G_INDEX" ] || [ "$1" = "$G_UUID" ]; then return 0; fi
	done <"$STATE/gpus"
	return 1
}

# True if the GPU last found answers. Blocks while it hangs.
gpu_answers() {
	while [ -e "$FAULTS/hang.$G_PCI" ]; do sleep 0.2; done
	[ ! -e "$FAULTS/lost.$G_PCI" ]
}

# run_python PROGRAM ARGUMENTS...
run_python() {
	_program=$1
	shift
	read -r _python <"$ROOT/lib/interpreter"
	[ -x "$_python" ] || _python=python3
	exec "$_python" -E -s -S "$ROOT/lib/$_program" "$@"
}
