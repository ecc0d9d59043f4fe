# The front end. With -f or -d it becomes the daemon, which alone needs Python.

help() {
	if [ "$WANTED" = 3 ]; then
		echo 'Usage: nvidia-cuda-mps-control -p 3 [-d|-f] [-m] [-a FILE] [-q] [COMMAND]'
		echo 'Commands: server, namespace, client, device, feature'
	else
		echo 'Simulated CUDA MPS Control. Like the real one, it lists no flags here.'
	fi
}

# r550 takes an unknown flag as a call of the front end. Later drivers refuse it.
unknown_flag() {
	[ "$BRANCH" -gt 550 ] && help && exit 1
	MODE=''
}

connect() {
	trap finish EXIT
	trap 'exit 143' TERM
	mps_connect "$PIPE" || no_daemon
}

no_daemon() { die 1 'Cannot find MPS control daemon process'; }

show_answer() { [ -z "$ANSWER" ] || printf '%s\n' "$ANSWER"; }

start
MODE='' WANTED=2 USERS=single CONFIG='' HELP=''
while [ $# -gt 0 ]; do
	case $BRANCH:$1 in
	*:-f | *:-d) MODE=$1 ;;
	*:-h | *:--help) HELP=1 ;;
	550:-*) unknown_flag && break ;;
	*:-multiuser-server | 615:-m | 615:--multiuser) USERS=multi ;;
	*:-v) echo "CUDA MPS Control binary version: $CUDA_VERSION" && exit 0 ;;
	615:-p | 615:--protocol) [ $# -gt 1 ] && WANTED=$2 && shift || unknown_flag ;;
	615:-a) [ $# -gt 1 ] && CONFIG=$2 && shift || unknown_flag ;;
	615:-q) set -- "$1" quit ;;
	*:-*) unknown_flag ;;
	*) break ;;
	esac
	shift
done
[ "$BRANCH" -lt 615 ] || WANTED=${CUDA_MPS_PROTOCOL_VERSION:-$WANTED}
case $WANTED in 2 | 3) ;; *) unknown_flag ;; esac
[ -z "$HELP" ] || { help && exit 0; }

PIPE=${CUDA_MPS_PIPE_DIRECTORY:-/tmp/nvidia-mps}
if [ -z "${CUDA_MPS_PIPE_DIRECTORY-}" ] && [ "$WANTED" = 3 ] && [ "$(id -u)" = 0 ]; then
	PIPE=/run/nvidia-mps
fi
[ -z "$MODE" ] || run_python nvidia-cuda-mps-control "$MODE" "$WANTED" "$USERS" "$PIPE" "$CONFIG"

connect
if [ "$PROTOCOL" = 3 ]; then
	case $* in *'
'* | *'	'*) die 1 'Error: Invalid argument' ;; esac
	mps_ask command "$@" || no_daemon
	[ "$STATUS" = 0 ] || die "$STATUS" "$ANSWER"
	show_answer
	exit 0
fi
# Whatever v2 makes of a command, the exit status is 0. Only `quit` may pass on the daemon's.
while read -r line || [ -n "$line" ]; do
	mps_ask command "$line" || no_daemon
	show_answer
	case $line in quit | 'quit '*) exit "$STATUS" ;; esac
done
exit 0
