#!/bin/sh
# Reports on this machine's GPUs, and then checks every kernel on them. It needs only their driver.
#
#     ./report.sh [FLAGS OF vkinfer report]
#
# Both print their results, and leave them in $OUT, by default this folder: report.txt, or report.json
# with --json, and check.txt. With CHECK=no there is no full check, which can take many minutes.
set -u
PATH=${PATH:-}:/usr/bin:/bin
here=$(cd "$(dirname "$0")" && pwd)
out=${OUT:-$here}
mkdir -p "$out" || exit 1
export VKINFER_CACHE="${VKINFER_CACHE:-$here/cache}"

# says TEXT: whether listing the devices prints TEXT.
says() {
    "$here/vkinfer" devices --json 2>&1 | grep -q "$1"
}

# The system's loader comes first, since it knows where the distribution keeps its drivers.
if says "cannot open the Vulkan loader"; then
    export LD_LIBRARY_PATH="$here/loader${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    export XDG_CONFIG_DIRS="${XDG_CONFIG_DIRS:-/etc/xdg}:/etc"
fi

# Containers often get NVIDIA's libraries without the manifest that names them. The second needs no X11.
for library in libGLX_nvidia.so.0 libEGL_nvidia.so.0; do
    if [ -e /dev/nvidiactl ] && ! says '"driver": "NVIDIA'; then
        mkdir -p "$VKINFER_CACHE"
        export VK_ADD_DRIVER_FILES="$VKINFER_CACHE/nvidia.json"
        printf '{"file_format_version": "1.0.0", "ICD": {"library_path": "%s", "api_version": "1.3.0"}}\n' \
            "$library" >"$VK_ADD_DRIVER_FILES"
    fi
done

# The check runs on the devices, and with the kernels, that the report does.
report=$out/report.txt devices= kernels=auto flag=
for argument; do
    case $flag$argument in
    --json) report=$out/report.json ;;
    --device | --kernels) flag=$argument= && continue ;;
    --device=*) devices=${argument#--device=} ;;
    --kernels=*) kernels=${argument#--kernels=} ;;
    esac
    flag=
done

"$here/vkinfer" report "$@" >"$report"
status=$?
cat "$report"
if [ "$status" = 0 ] && [ "${CHECK:-yes}" != no ]; then
    echo "checking every kernel, into $out/check.txt" >&2
    "$here/vkinfer" check --kernels "$kernels" ${devices:+--device "$devices"} >"$out/check.txt"
    status=$?
    cat "$out/check.txt" >&2
fi
exit "$status"
