start
run_python nvidia-ctk "$@"
