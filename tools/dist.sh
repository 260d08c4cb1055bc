# Packs the binary with what it needs to report on a machine that has only a GPU driver.

# make_archive BINARY FOLDER: prints the archive's path.
make_archive() {
    [[ $(uname -sm) == "Linux x86_64" ]] || fail "the archive is for Linux on x86-64, and must be made there"
    local name=vkinfer-linux-x86_64 prefix=$cache/loader
    local contents=$2/$name
    # conda-forge's loader needs only glibc 2.17, and no library of a window system.
    from_conda loader libvulkan-loader || fail "the Vulkan loader comes from conda-forge; install micromamba"
    rm -rf "$contents"
    mkdir -p "$contents/loader"
    strip -o "$contents/vkinfer" "$1"
    cp tools/report.sh LICENSE-* "$contents"
    cp -L "$prefix/lib/libvulkan.so.1" "$contents/loader"
    echo "The Vulkan loader of the Khronos Group, github.com/KhronosGroup/Vulkan-Loader, under ../LICENSE-APACHE." \
        >"$contents/loader/NOTICE"
    tar --create --gzip --owner 0 --group 0 --file "$contents.tar.gz" --directory "$2" "$name"
    rm -r "$contents"
    say "it needs $(objdump -T "$1" | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -n 1) or later"
    echo "$contents.tar.gz"
}
