//! Multiplies by one matrix in host memory, and attends, on every selected GPU at once. No model is involved.
//!
//!     cargo run --release --example shared_weights

use vkinfer::{
    DType, HostRegion, Result,
    backend::{
        Backend, Bindings, Buffer, Cache, CacheType, Shard, Step,
        vulkan::{self, VulkanOptions},
    },
    graph::{Builder, Heads},
};

const WIDTH: usize = 64;
const TOKENS: usize = 3;

fn main() -> Result<()> {
    let mut graph = Builder::new();
    let (x, weight) = (graph.input(WIDTH), graph.weight(DType::F32, WIDTH, WIDTH));
    let y = graph.matmul(x, weight);
    graph.attention(x, x, y, Heads::new(1, 1, WIDTH));
    let graph = graph.finish()?;

    // Twice the identity, in memory that is aligned for any driver.
    let weights = HostRegion::allocate(weight.bytes(), 65536)?;
    write(&weights, (0..WIDTH * WIDTH).map(|at| if at / WIDTH == at % WIDTH { 2.0 } else { 0.0 }))?;

    let mut running = Vec::new();
    for gpu in vulkan::open(&VulkanOptions::default())? {
        let (input, output) = (gpu.allocate_host(4 * TOKENS * WIDTH)?, gpu.allocate_host(4 * TOKENS * WIDTH)?);
        write(input.host()?, (0..TOKENS * WIDTH).map(|at| (1 + at / WIDTH) as f32 / 8.0))?;
        let cache = || gpu.allocate(TOKENS * CacheType::F16.row_bytes(WIDTH));

        let mut bindings = Bindings::new(TOKENS, gpu.allocate(gpu.scratch_bytes(&graph, TOKENS))?, output.clone());
        bindings.inputs.push(input);
        bindings.caches.insert(0, Cache::new(cache()?, cache()?));
        let matrix = share(&*gpu, &weights)?.slice(0, weight.bytes())?;
        bindings.weights.insert(weight.id, vec![Shard::new(0..weight.rows, matrix)]);

        let mut program = gpu.compile(&graph, &bindings)?;
        program.submit(Step::new(0, &[]))?;
        running.push((gpu, program, output));
    }
    for (gpu, mut program, output) in running {
        program.wait()?;
        let bytes = output.host()?.read()?;
        let firsts = bytes.as_chunks().0.iter().step_by(WIDTH).map(|&bytes| f32::from_ne_bytes(bytes));
        println!("{}: {:.3?}", gpu.capabilities().name, Vec::from_iter(firsts));
    }
    Ok(())
}

/// The region itself, or a copy for a device that will not import it.
fn share(gpu: &dyn Backend, region: &HostRegion) -> Result<Buffer> {
    gpu.import(region).or_else(|refusal| {
        eprintln!("{refusal}");
        let copy = gpu.allocate_host(region.len())?;
        copy.host()?.write()?.copy_from_slice(&region.read()?);
        Ok(copy)
    })
}

fn write(region: &HostRegion, numbers: impl Iterator<Item = f32>) -> Result<()> {
    region.write()?.as_chunks_mut().0.iter_mut().zip(numbers).for_each(|(bytes, it)| *bytes = it.to_ne_bytes());
    Ok(())
}
