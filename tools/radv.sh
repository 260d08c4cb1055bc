# Sets up AMD's Vulkan driver so that it compiles for a card that is not there. Nothing can run on it.

# use_radv FAMILY
use_radv() {
    local driver prefix=$cache/radv
    if grep -qs VERSION_CODENAME=bookworm /etc/os-release; then
        # Debian 12's own driver predates cooperative matrices.
        [[ -e $prefix/.ready ]] || unpack_backported_radv "$prefix"
        driver=$prefix/radv.json
        add_library_path "$(compgen -G "$prefix/usr/lib/*-linux-gnu")"
    elif ! driver=$(system_manifest 'icd.d/radeon_icd*.json'); then
        from_distribution "libvulkan1 mesa-vulkan-drivers" "vulkan-loader mesa-vulkan-drivers" "vulkan-radeon"
        driver=$(system_manifest 'icd.d/radeon_icd*.json') || fail "the distribution's Mesa has no RADV"
    fi
    export VK_DRIVER_FILES=$driver RADV_FORCE_FAMILY=$1 NODEVICE_SELECT=1
    unset VKINFER_VISIBLE_DEVICES GGML_VK_VISIBLE_DEVICES
}

# Fetches with a package list of its own, so that nothing on the system changes.
unpack_backported_radv() {
    local prefix=$1 mirror package
    say "unpacking RADV from bookworm-backports into $prefix"
    # shellcheck disable=SC2016 # apt expands these
    mirror=$(apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' | awk '$1 == "bookworm" {print $2; exit}')
    mkdir -p "$prefix"/apt/{lists,archives}/partial
    printf "deb $mirror %s main\n" bookworm bookworm-backports >"$prefix/apt/sources.list"
    local apt=(apt-get -qq -o "Dir::Etc::SourceList=$prefix/apt/sources.list" -o Dir::Etc::SourceParts=/dev/null
        -o "Dir::State::Lists=$prefix/apt/lists" -o "Dir::Cache=$prefix/apt" -o Debug::NoLocking=1
        -o "APT::Sandbox::User=$(id -un)")
    "${apt[@]}" update >&2
    "${apt[@]}" install --download-only --reinstall --no-install-recommends \
        {mesa-vulkan-drivers,libdrm2,libdrm-amdgpu1}/bookworm-backports libvulkan1 >&2
    for package in "$prefix"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$prefix"; done
    sed -E 's|"[^"]*(libvulkan_radeon\.so)"|"\1"|' "$prefix"/usr/share/vulkan/icd.d/radeon_icd*.json >"$prefix/radv.json"
    rm -rf "$prefix/apt"
    touch "$prefix/.ready"
}
