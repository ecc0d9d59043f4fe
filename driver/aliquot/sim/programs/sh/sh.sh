# The host's /bin/sh for OCI hooks. The subshell keeps the hook's environment as bare as it came.

OCI_STATE=$(/bin/cat && echo .)
OCI_STATE=${OCI_STATE%.}
(start && mirror)
printf %s "$OCI_STATE" | /bin/sh "$@"
