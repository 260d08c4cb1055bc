//! The shape of the source: each module uses only those below it, and few know the operations.

use std::{collections::BTreeMap, fs, path::Path};

/// From the top.
const LAYERS: &str = "internal api generated draft engine exec cache sample tune load plan options arch network text format \
                      source progress backend graph quant host threads error units";

/// Each file of a module, without its comments.
fn sources(path: &Path) -> Vec<(String, String)> {
    let Ok(entries) = fs::read_dir(path) else {
        let text = fs::read_to_string(path.with_extension("rs")).unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        return vec![(path.display().to_string(), code.collect())];
    };
    entries.flat_map(|entry| sources(&entry.unwrap().path())).collect()
}

fn module(name: &str) -> Vec<(String, String)> {
    sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(name))
}

/// The first name of a path, or of each path in braces.
fn first_names(tree: &str) -> Vec<&str> {
    let name = |at: usize| tree[at..].trim_start().split(|it: char| !it.is_alphanumeric() && it != '_').next().unwrap();
    let (mut names, mut depth) = (Vec::new(), 0);
    for (at, character) in tree.char_indices() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        match (depth, character) {
            (0, _) if at == 0 => return vec![name(0)],
            (0, _) => break,
            (1, '{' | ',') => names.push(name(at + 1)),
            _ => {}
        }
    }
    names.into_iter().filter(|name| !name.is_empty()).collect()
}

#[test]
fn no_module_uses_one_above_it() {
    let layers = Vec::from_iter(LAYERS.split_whitespace());
    let (_, root) = module("lib").remove(0);
    let exports = root.split("pub use ").skip(1).map(|export| export.split_once("::").unwrap());
    let homes =
        BTreeMap::from_iter(exports.flat_map(|(home, names)| first_names(names).into_iter().map(move |it| (it, home))));
    for (level, layer) in layers.iter().enumerate() {
        for (file, code) in module(layer) {
            for name in code.split("crate::").skip(1).flat_map(first_names) {
                let home = homes.get(name).unwrap_or(&name);
                assert!(layers[level..].contains(home), "{file} uses {name}");
            }
        }
    }
}

#[test]
fn only_graphs_and_backends_match_on_operations() {
    for layer in LAYERS.split_whitespace().filter(|layer| !["graph", "backend"].contains(layer)) {
        module(layer).iter().for_each(|(file, code)| assert!(!code.contains("Op::"), "{file}"));
    }
}
