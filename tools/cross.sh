# Lints the whole crate for other systems. Nothing is linked, so their standard libraries are all that it takes.

# use_standard_library TARGET: fails if neither rustup nor conda-forge has one for this compiler.
use_standard_library() {
    local target=$1
    local version
    version=$(rustc --version | cut -d ' ' -f 2)
    [[ -d $(rustc --print sysroot)/lib/rustlib/$target ]] && return
    has rustup && rustup target add "$target" && return
    from_conda "rust-std-$target-$version" "rust-std-$target=$version" || return 1
    export "CARGO_TARGET_$(tr a-z- A-Z_ <<<"$target")_RUSTFLAGS=--sysroot=$cache/rust-std-$target-$version"
}

# lint_for TARGET
lint_for() {
    local target=$1
    if ! use_standard_library "$target"; then
        say "warning: $target is NOT checked, since neither rustup nor conda-forge gave its standard library"
        return
    fi
    # The TLS library's build script would need a C compiler for the target. These settings stand in for it.
    local tls
    tls=$(cargo metadata --locked --format-version 1 --filter-platform "$target" | grep -o '"links":"aws_lc_[0-9_]*"' | cut -d '"' -f 4)
    cargo clippy --locked --target "$target" --all-targets \
        --config "target.$target.$tls.rustc-cfg=['universal', 'aws_lc_has_native_private_seed']" \
        --config "target.$target.$tls.include='none'" -- -D warnings
}
