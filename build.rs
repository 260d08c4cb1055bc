//! Compiles the GLSL kernels, and writes a table that embeds their SPIR-V.
//!
//! A kernel that reads weights is compiled once for each file in `shaders/formats`. One that sums
//! across invocations is compiled with and without subgroup operations.

#[path = "src/quant/grids.rs"]
mod grids;
#[path = "src/quant/shader_tables.rs"]
mod shader_tables;

use std::{
    env,
    error::Error,
    fmt::Write,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use shaderc::{CompileOptions, Compiler, EnvVersion, ResolvedInclude, ShaderKind, TargetEnv};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const SHADERS: &str = "shaders";

#[derive(Debug)]
struct Module {
    kernel: String,
    format: Option<String>,
    subgroups: bool,
}

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed={SHADERS}");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let modules = modules()?;
    let mut version = DefaultHasher::new();
    let mut table = String::new();
    for (index, (module, spirv)) in modules.iter().zip(compile_all(&modules)?).enumerate() {
        let spirv = spirv.inspect_err(|error| eprintln!("{module:?}:\n{error}"))?;
        spirv.hash(&mut version);
        let path = out.join(format!("{index}.spv"));
        fs::write(&path, spirv)?;
        let Module { kernel, format, subgroups } = module;
        writeln!(table, "    ({kernel:?}, {format:?}, {subgroups}, include_bytes!({path:?})),")?;
    }
    let code = format!("const VERSION: u64 = {};\nstatic MODULES: &[Module] = &[\n{table}];\n", version.finish());
    Ok(fs::write(out.join("shaders.rs"), code)?)
}

fn modules() -> Result<Vec<Module>> {
    let formats = stems(&Path::new(SHADERS).join("formats"), "glsl")?;
    let mut modules = Vec::new();
    for kernel in stems(Path::new(SHADERS), "comp")? {
        let formats: Vec<_> = match kernel.as_str() {
            "matmul_integer" | "matvec_integer" => {
                formats.iter().filter(|format| is_quantised(format)).map(Some).collect()
            }
            "matmul_cooperative_integer" => {
                let suits = |format: &&String| is_quantised(format) && !shader_tables::has_fine_scales(format);
                formats.iter().filter(suits).map(Some).collect()
            }
            "embed" | "matvec" | "matmul" | "matmul_cooperative" | "matmul_cooperative_half" => {
                formats.iter().map(Some).collect()
            }
            _ => vec![None],
        };
        let subgroups: &[bool] = match kernel.as_str() {
            "matvec" | "matvec_integer" | "attention" | "finish_heads" | "rms_norm" | "route" | "route_sigmoid"
            | "to_bytes" | "join" | "reduce" | "recurrence" => &[false, true],
            "to_halves" => &[true],
            name if name.contains("cooperative") => &[true],
            _ => &[false],
        };
        for format in formats {
            let module = |&subgroups| Module { kernel: kernel.clone(), format: format.cloned(), subgroups };
            modules.extend(subgroups.iter().map(module));
        }
    }
    Ok(modules)
}

fn is_quantised(format: &str) -> bool {
    !["F32", "F16", "BF16", "F8_E4M3"].contains(&format)
}

fn stems(folder: &Path, extension: &str) -> Result<Vec<String>> {
    let mut stems = Vec::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        stems.extend(name.to_string_lossy().strip_suffix(&format!(".{extension}")).map(str::to_owned));
    }
    stems.sort();
    Ok(stems)
}

/// Compiles on as many threads as cargo allows jobs.
fn compile_all(modules: &[Module]) -> Result<Vec<Result<Vec<u8>>>> {
    let (compiler, jobs) = (Compiler::new()?, env::var("NUM_JOBS")?.parse::<usize>()?);
    let (next, results) = (AtomicUsize::new(0), Vec::from_iter(modules.iter().map(|_| OnceLock::new())));
    thread::scope(|scope| {
        for _ in 0..jobs.max(1) {
            scope.spawn(|| {
                while let index = next.fetch_add(1, Ordering::Relaxed)
                    && index < modules.len()
                {
                    results[index].get_or_init(|| compile(&compiler, &modules[index]));
                }
            });
        }
    });
    Ok(results.into_iter().filter_map(OnceLock::into_inner).collect())
}

fn compile(compiler: &Compiler, module: &Module) -> Result<Vec<u8>> {
    let flag = |on: bool| Some(if on { "1" } else { "0" });
    let mut options = CompileOptions::new()?;
    options.set_target_env(TargetEnv::Vulkan, EnvVersion::Vulkan1_2 as u32);
    options.set_warnings_as_errors();
    options.add_macro_definition("SUBGROUPS", flag(module.subgroups));
    if let Some(format) = &module.format {
        options.add_macro_definition("QUANTISED", flag(is_quantised(format)));
        options.add_macro_definition("FINE_SCALES", flag(shader_tables::has_fine_scales(format)));
        if let Some((length, word)) = shader_tables::table(format) {
            let quad = |at| format!("uvec4({})", [0, 1, 2, 3].map(|i| format!("{}u", word(at + i))).join(","));
            options.add_macro_definition("TABLE", Some(&Vec::from_iter((0..length).step_by(4).map(quad)).join(",")));
            options.add_macro_definition("TABLE_WORDS", Some(&format!("{length}u")));
        }
    }
    options.set_include_callback(|name, _, _, _| {
        let name = name.replace("FORMAT", module.format.as_deref().unwrap_or_default());
        let content = fs::read_to_string(Path::new(SHADERS).join(&name)).map_err(|error| format!("{name}: {error}"))?;
        Ok(ResolvedInclude { resolved_name: name, content })
    });
    let name = format!("{}.comp", module.kernel);
    let source = fs::read_to_string(Path::new(SHADERS).join(&name))?;
    Ok(compiler
        .compile_into_spirv(&source, ShaderKind::Compute, &name, "main", Some(&options))?
        .as_binary_u8()
        .to_vec())
}
