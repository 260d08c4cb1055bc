# Finds or installs the tools that ./dev needs. For each, the system's own is used if it is good
# enough, then conda-forge's, and then the distribution's.

cache=${VKINFER_DEV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/vkinfer-dev}
conda=$(command -v micromamba || command -v mamba || command -v conda || true)

say() {
    echo "dev: $*" >&2
}

fail() {
    say "$@"
    exit 1
}

has() {
    command -v "$1" >/dev/null
}

add_library_path() {
    export LD_LIBRARY_PATH=$1${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    export DYLD_FALLBACK_LIBRARY_PATH=$1${DYLD_FALLBACK_LIBRARY_PATH:+:$DYLD_FALLBACK_LIBRARY_PATH}
}

# from_conda NAME PACKAGE...: makes sure of $cache/NAME, and fails if conda-forge cannot provide it.
from_conda() {
    local prefix=$cache/$1
    shift
    [[ -e $prefix/.ready ]] && return
    [[ -n $conda ]] || return 1
    say "installing $* from conda-forge into $prefix"
    rm -rf "$prefix"
    "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2 || return 1
    touch "$prefix/.ready"
}

# from_distribution APT_PACKAGES DNF_PACKAGES PACMAN_PACKAGES
# shellcheck disable=SC2086 # each argument is a list of packages
from_distribution() {
    local root=
    ((EUID == 0)) || root=sudo
    if has apt-get; then
        say "installing $1 with apt"
        $root apt-get update -qq && $root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $1
    elif has dnf; then
        say "installing $2 with dnf"
        $root dnf install -y $2
    elif has pacman; then
        say "installing $3 with pacman"
        $root pacman -S --needed --noconfirm $3
    else
        fail "install micromamba, or your system's equivalents of: $1"
    fi >&2
}

use_compilers() {
    has cc || from_distribution "build-essential" "gcc gcc-c++ make" "base-devel"
    has cargo || PATH=$PATH:$HOME/.cargo/bin
    if ! has cargo; then
        from_conda rust rust || fail "Rust is missing; install it from https://rustup.rs"
        PATH=$cache/rust/bin:$PATH
    fi
    use_shaderc
}

use_shaderc() {
    [[ -z ${SHADERC_LIB_DIR:-}${VULKAN_SDK:-} ]] || return 0
    # Older ones lack cooperative matrices or integer dot products.
    pkg-config --atleast-version 2025.2 shaderc 2>/dev/null && return
    if from_conda shaderc "shaderc>=2025.2"; then
        export SHADERC_LIB_DIR=$cache/shaderc/lib
        add_library_path "$SHADERC_LIB_DIR"
    else
        export SHADERC_LIB_DIR=$cache/bundled-shaderc
        [[ -e $SHADERC_LIB_DIR/libshaderc_combined.a ]] || build_bundled_shaderc
    fi
}

# Left alone, shaderc-sys would build its copy again for each cargo profile and each checkout.
build_bundled_shaderc() {
    { has cmake && has python3 && has git && has c++ && has ninja; } || from_distribution \
        "cmake python3 git g++ ninja-build" "cmake python3 git gcc-c++ ninja-build" "cmake python git gcc ninja"
    say "building the bundled shaderc into $SHADERC_LIB_DIR; this takes 25 to 40 processor-minutes, once"
    local build=$cache/bundled-shaderc-build
    mkdir -p "$SHADERC_LIB_DIR" "$build"
    # A crate of its own, since cargo cannot build one build dependency of ours alone.
    : >"$build/lib.rs"
    cat >"$build/Cargo.toml" <<'EOF'
package = { name = "bundled", edition = "2024" }
lib = { path = "lib.rs" }
dependencies = { shaderc-sys = { version = "0.10", features = ["build-from-source"] } }
workspace = {}
EOF
    cargo build --release --manifest-path "$build/Cargo.toml" --target-dir "$build" || fail "shaderc did not build"
    mv "$build"/release/build/shaderc-sys-*/out/lib/libshaderc_combined.a "$SHADERC_LIB_DIR" || fail "shaderc left no library"
    rm -rf "$build"
}

# system_manifest KIND/PATTERN: the first such Vulkan manifest of the system's.
system_manifest() {
    compgen -G "/usr/share/vulkan/$1" | grep -v i686 | head -n 1
}

is_vulkan_1_4() {
    [[ -n $1 ]] && grep -Eq '"api_version" *: *"1\.([4-9]|[1-9][0-9])\.' "$1"
}

# use_lavapipe N: makes N software devices the only ones, and the validation layer available.
use_lavapipe() {
    local driver layer copies=$cache/devices
    driver=$(system_manifest 'icd.d/lvp_icd*.json') || true
    layer=$(system_manifest 'explicit_layer.d/VkLayer_khronos_validation.json') || true
    if is_vulkan_1_4 "$driver" && is_vulkan_1_4 "$layer"; then
        :
    elif from_conda vulkan "mesa-lavapipe>=25" "vulkan-validation-layers>=1.4" libvulkan-loader; then
        driver=$(compgen -G "$cache/vulkan/share/vulkan/icd.d/lvp_icd*.json")
        copies=$cache/vulkan/lib # where the driver looks for its own libraries
        expose_conda_vulkan
    else
        [[ -n $driver && -n $layer ]] || from_distribution "libvulkan1 mesa-vulkan-drivers vulkan-validationlayers" \
            "vulkan-loader mesa-vulkan-drivers vulkan-validation-layers" \
            "vulkan-icd-loader vulkan-swrast vulkan-validation-layers"
        driver=$(system_manifest 'icd.d/lvp_icd*.json') || fail "the distribution's Mesa has no lavapipe; install micromamba"
        is_vulkan_1_4 "$driver" || say "this lavapipe is old and very slow; with micromamba installed, a newer one is used"
    fi
    # The loader makes a device of each driver, but skips a library that it has seen, so each is a copy.
    local library copy device
    library=$(sed -nE 's/.*"library_path" *: *"([^"]*)".*/\1/p' "$driver")
    [[ $library == /* ]] || library=$(find /usr/lib64 /usr/lib -maxdepth 2 -name "$library" 2>/dev/null | head -n 1) || true
    mkdir -p "$copies"
    VK_DRIVER_FILES=
    for ((device = 0; device < $1; device++)); do
        copy=$copies/lavapipe-$device
        cmp -s "$library" "$copy.so" || cp -p "$library" "$copy.so"
        sed -E "s|(\"library_path\" *: *\")[^\"]*|\1$copy.so|" "$driver" >"$copy.json"
        VK_DRIVER_FILES+=${VK_DRIVER_FILES:+:}$copy.json
    done
    export SIMGPU_DRIVER=$copies/lavapipe-0.so
    export VK_DRIVER_FILES NODEVICE_SELECT=1
    unset VKINFER_VISIBLE_DEVICES GGML_VK_VISIBLE_DEVICES
}

# Shows programs the loader and the layer, but not the rest of conda's libraries.
expose_conda_vulkan() {
    local prefix=$cache/vulkan exposed=$cache/vulkan/exposed library
    mkdir -p "$exposed"
    for library in libvulkan.so.1 libstdc++.so.6 libgcc_s.so.1; do
        [[ -e $exposed/$library ]] || ln -s "$prefix/lib/$library" "$exposed"
    done
    [[ -e $exposed/validation.json ]] || sed "s|\"\(libVkLayer_khronos_validation\)|\"$prefix/lib/\1|" \
        "$prefix/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json" >"$exposed/validation.json"
    add_library_path "$exposed"
    export VK_LAYER_PATH=$exposed
}

# Builds the shim with which the tests make lavapipe act as discrete cards.
use_simgpu() {
    local headers=/usr/include
    if ! grep -qs VK_KHR_cooperative_matrix $headers/vulkan/vulkan_core.h; then
        if from_conda vulkan-headers libvulkan-headers; then
            headers=$cache/vulkan-headers/include
        else
            [[ -e $headers/vulkan/vk_icd.h ]] || from_distribution libvulkan-dev vulkan-headers vulkan-headers
        fi
    fi
    export SIMGPU=$cache/simgpu.so
    [[ $SIMGPU -nt tests/simgpu/simgpu.c ]] ||
        cc -O2 -shared -fPIC -Wl,-Bsymbolic,-z,nodelete -I"$headers" -o "$SIMGPU" tests/simgpu/simgpu.c
}

# Installs the Python packages with which the tests call the server, and that check their types.
use_clients() {
    local prefix=$cache/clients wanted=tests/clients/requirements.txt
    export VKINFER_TEST_PYTHON=$prefix/bin/python
    cmp -s $wanted "$prefix/requirements.txt" && return
    say "installing $wanted from PyPI into $prefix"
    if ! python3 -m venv --clear "$prefix" 2>/dev/null; then
        from_distribution python3-venv python3 python
        python3 -m venv --clear "$prefix"
    fi
    "$VKINFER_TEST_PYTHON" -m pip install --quiet --disable-pip-version-check --requirement $wanted >&2
    cp $wanted "$prefix"
}
