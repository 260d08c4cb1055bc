//! Times every kernel variant at the shapes of an 8B model, on each selected device.
//!
//!     cargo bench --bench kernels -- [TYPE...] [BATCH...]

use vkinfer::{
    DType, Result,
    backend::{Backend, vulkan},
    internal,
};

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let named: Vec<DType> = DType::ALL.iter().copied().filter(|it| arguments.contains(&it.to_string())).collect();
    let numbers: Vec<usize> = arguments.iter().filter_map(|argument| argument.parse().ok()).collect();
    let dtypes = if named.is_empty() { DType::ALL } else { &named };
    let batches = if numbers.is_empty() { &[1, 64] } else { &numbers[..] };

    for gpu in vulkan::open(&Default::default())? {
        let ceilings = internal::gpu::ceilings(&gpu)?;
        let (gbps, gflops) = (ceilings.read_bytes_per_second / 1e9, ceilings.flops / 1e9);
        println!("{}: reads {gbps:.1} GB/s, computes {gflops:.0} GFLOP/s", gpu.capabilities().name);
        let layers = dtypes.iter().flat_map(|&dtype| batches.iter().map(move |&batch| (dtype, batch)));
        internal::gpu::time_kernels(&gpu, &Vec::from_iter(layers), print)?;
    }
    Ok(())
}

fn print(trial: vulkan::Trial) {
    println!("\n{}", trial.problem);
    for candidate in trial.candidates {
        let rates = candidate.seconds.map(|seconds| {
            let (gbps, gflops) = (trial.bytes as f64 / seconds / 1e9, trial.flops as f64 / seconds / 1e9);
            format!("{gbps:8.2} GB/s {gflops:9.1} GFLOP/s")
        });
        println!("  {:36} {}", candidate.variant, rates.as_deref().unwrap_or("wrong result"));
    }
}
