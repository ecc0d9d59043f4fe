# Only apply-cuda-memory-limits does anything: the other hooks arrange libraries that nobody loads.

# The first entry wins, so a container's own variable shadows one that CDI appends.
variable() {
	grep -o "\"$1=[^\"]*\"" "$BUNDLE/config.json" | sed -n '1s/^[^=]*=\(.*\)"$/\1/p'
}

apply_limits() {
	OCI_STATE=$(cat)
	BUNDLE=${OCI_STATE#*\"bundle\":}
	BUNDLE=${BUNDLE#*\"}
	BUNDLE=${BUNDLE%%\"*}
	[ -f "$BUNDLE/config.json" ] || die 1 'failed to load the OCI spec'
	soft=$(variable NVIDIA_GPU_MEMORY_REQUEST) hard=$(variable NVIDIA_GPU_MEMORY_LIMIT)
	[ -n "$soft" ] && [ -n "$hard" ] || exit 0
	is_number "$soft" && is_number "$hard" || die 1 'failed to parse the GPU memory limits'
	mirror || die 1 'failed to find the cgroup of the container'
	while [ $# -gt 1 ]; do
		if [ "$1" = --gpu-id ]; then
			"$ROOT/driver-root/usr/bin/nvidia-smi" memory-limits --set -n "$ROOT/cgroup$UNIFIED" \
				--soft-limit "$soft" --hard-limit "$hard" -i "$2" >&2 || exit 1
		fi
		shift
	done
}

case ${1-} in
create-symlinks | enable-cuda-compat | update-ldcache | disable-device-node-modification | \
	update-application-profile) exit 0 ;;
esac
start
case $BRANCH:${1-} in
*:--version) echo "NVIDIA CDI Hook version $TOOLKIT_VERSION" ;;
615:apply-cuda-memory-limits) apply_limits "$@" ;;
*) echo "Unsupported CDI hook: ${1-}" >&2 ;;
esac
