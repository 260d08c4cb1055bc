//! `vkinfer bench-load`

use std::{
    env,
    io::{self, BufReader},
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use serde::Serialize;
use tempfile::{NamedTempFile, TempPath};
use vkinfer::{
    LoadMode, Model, Sampler, Sampling,
    backend::{Backend, Transfer, vulkan::VulkanBackend},
    internal::{self, Files, Generated, Size, resident_bytes},
};

use crate::{
    args::{Gpus, ModelArgs},
    terminal::{self, row},
};

#[derive(clap::Args)]
#[command(after_help = "With --load-mode, only that case is measured, and the page cache is left alone.")]
pub struct Args {
    /// Rounds, in each of which every case has a turn; the median is reported
    #[arg(short, long, value_name = "N", default_value = "3")]
    repetitions: NonZeroUsize,
    /// Write a model with random weights to a temporary file, and load that; bench --help has the names
    #[arg(long, value_name = "NAME", conflicts_with_all = ["model", "hf_repo"])]
    generated: Option<Generated>,
    /// Write it to this new file instead, and keep it
    #[arg(long, value_name = "FILE", requires = "generated")]
    save: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum PageCache {
    Warm,
    Cold,
    Untouched,
}

#[derive(Clone, Copy, Serialize)]
struct Case {
    mode: LoadMode,
    shared_host: bool,
    cache: PageCache,
}

#[derive(Clone, Serialize)]
struct Row {
    #[serde(flatten)]
    case: Case,
    /// What `auto` came to.
    chosen_mode: LoadMode,
    devices: usize,
    /// From no Vulkan instance to every weight in place.
    load_s: f64,
    gbps: f64,
    /// Of the rate at which the file can be read at all, from the disk or the page cache.
    read_share: Option<f64>,
    /// Of the rate at which the devices can copy from host memory.
    copy_share: Option<f64>,
    /// Growth of the resident set, less the weights of a device whose memory is RAM.
    host_peak_bytes: usize,
    /// Includes the load, and compiling the kernels.
    first_token_s: f64,
}

/// Bytes a second.
#[derive(Default)]
struct Ceilings {
    disk: Option<f64>,
    page_cache: Option<f64>,
    /// For the first device, the first two together, and so on.
    copy: Vec<f64>,
}

pub fn main(args: Args) -> Result<()> {
    // A temporary file lasts until the end of this function.
    let temporary;
    let path = match (args.generated, args.save) {
        (Some(generated), Some(path)) => {
            ensure!(!path.exists(), "--save {} exists; name a new file", path.display());
            // It gets its name only once it is whole.
            write(generated, path.parent().unwrap_or(Path::new(".")))?.persist_noclobber(&path)?;
            path
        }
        (Some(generated), None) => {
            temporary = write(generated, &env::temp_dir())?;
            temporary.to_path_buf()
        }
        (None, _) => args.model.name.path()?,
    };
    let files = Files::open(&path)?;
    let (cases, ceilings) = match args.model.mode() {
        Some(mode) => {
            let case = Case { mode, shared_host: !args.model.no_shared_host, cache: PageCache::Untouched };
            (vec![(case, args.model.clone())], Ceilings::default())
        }
        None => all_cases(&args.model, &files)?,
    };
    let mut runs = vec![Vec::new(); cases.len()];
    for _ in 0..args.repetitions.get() {
        for ((case, model), runs) in cases.iter().zip(&mut runs) {
            match case.cache {
                PageCache::Warm => drop(files.read_rate(LoadMode::Stream)?),
                PageCache::Cold => drop(files.evict()),
                PageCache::Untouched => {}
            }
            runs.push(measure(*case, model, &path, &ceilings)?);
        }
    }
    let median = |mut runs: Vec<Row>| {
        runs.sort_by(|a, b| a.load_s.total_cmp(&b.load_s));
        runs.swap_remove(runs.len() / 2)
    };
    let rows = Vec::from_iter(runs.into_iter().map(median));
    if args.json { terminal::json(&rows) } else { print(&rows, &ceilings) }
}

fn write(generated: Generated, folder: &Path) -> Result<TempPath> {
    let failed =
        |error: io::Error| anyhow!("cannot write {} in {}: {error}", Size(generated.bytes()), folder.display());
    let mut file = NamedTempFile::new_in(folder).map_err(failed)?;
    io::copy(&mut BufReader::with_capacity(1 << 20, generated.reader()), &mut file).map_err(failed)?;
    Ok(file.into_temp_path())
}

fn all_cases(model: &ModelArgs, files: &Files) -> Result<(Vec<(Case, ModelArgs)>, Ceilings)> {
    let gpus = model.open_gpus()?;
    let can_evict = files.evict();
    if !can_evict {
        tracing::warn!("the model cannot be dropped from the page cache here, so there are no cold cases");
    }
    let disk = can_evict.then(|| files.read_rate(LoadMode::Direct)).transpose()?;
    files.read_rate(LoadMode::Stream)?;
    let copy = (1..=gpus.len()).map(|count| copy_rate(&gpus[..count])).collect::<Result<_>>()?;
    let ceilings = Ceilings { disk, page_cache: Some(files.read_rate(LoadMode::Stream)?), copy };

    // A split that was given is for all the devices.
    let fewest = if model.tensor_split.is_some() { gpus.len() } else { gpus.len().min(1) };
    let mut cases = Vec::new();
    for cache in [PageCache::Warm, PageCache::Cold].into_iter().take(1 + usize::from(can_evict)) {
        for count in fewest..=gpus.len() {
            let mut model = model.clone();
            model.devices.device =
                Some(Vec::from_iter(gpus[..count].iter().map(|gpu| gpu.info().index.to_string())).join(","));
            model.main_gpu = None;
            model.tensor_split.get_or_insert(vec![1.0; count]);
            if model.vram_budget.len() == gpus.len() {
                model.vram_budget.truncate(count);
            }
            for mode in [LoadMode::Auto, LoadMode::Mmap, LoadMode::Stream, LoadMode::Direct] {
                // The CPU has no staging.
                let wanted = |&shared: &bool| if count == 0 { shared } else { !(shared && model.no_shared_host) };
                let sharing = [true, false].into_iter().filter(wanted);
                cases.extend(sharing.map(|shared_host| (Case { mode, shared_host, cache }, model.clone())));
            }
        }
    }
    Ok((cases, ceilings))
}

/// Bytes a second that these devices copy from host memory, all at once.
pub fn copy_rate(gpus: &[std::sync::Arc<VulkanBackend>]) -> Result<f64> {
    const PIECE: usize = 4 << 20;
    let transfers = gpus.iter().map(|gpu| {
        let pieces = (gpu.free_memory() / 2 / PIECE).clamp(1, 64);
        let (from, to) = (gpu.allocate_host(PIECE)?, gpu.allocate(pieces * PIECE)?);
        from.host()?.write()?.fill(1);
        (0..pieces).map(|index| Transfer::new(from.clone(), &to.slice(index * PIECE, PIECE)?)).collect()
    });
    let transfers: Vec<Vec<_>> = transfers.collect::<Result<_, vkinfer::Error>>()?;
    let mut best = f64::INFINITY;
    for _ in 0..4 {
        let start = Instant::now();
        let copies = gpus.iter().zip(&transfers).map(|(gpu, transfers)| gpu.copy(transfers));
        copies.collect::<Result<Vec<_>, _>>()?.iter_mut().try_for_each(|copy| copy.wait())?;
        best = best.min(start.elapsed().as_secs_f64());
    }
    Ok((transfers.iter().flatten().count() * PIECE) as f64 / best)
}

fn measure(case: Case, args: &ModelArgs, path: &Path, ceilings: &Ceilings) -> Result<Row> {
    let (timed, growth) = with_peak_memory(|| -> Result<(Model, Gpus, f64)> {
        let start = Instant::now();
        let (file, gpus, ()) = args.at(path).open(|_| Ok(()))?;
        let mut options = args.options(&gpus);
        (options.mode, options.shared_host, options.warm_up) = (case.mode, case.shared_host, None);
        Ok((file.load(&options)?, gpus, start.elapsed().as_secs_f64()))
    })?;
    let (model, gpus, load_s) = timed?;
    let start = Instant::now();
    let mut session = model.session()?;
    session.feed(&[0])?;
    session.sample(&mut Sampler::new(&Sampling::greedy())?)?;
    let first_token_s = load_s + start.elapsed().as_secs_f64();
    internal::verify(&model, path)?;

    let plan = model.plan();
    let in_ram =
        plan.devices.iter().filter(|it| gpus.get(it.device).is_some_and(|gpu| gpu.info().driver.contains("llvmpipe")));
    let rate = model.info().weight_bytes as f64 / load_s;
    let from_disk = case.cache == PageCache::Cold || plan.mode == LoadMode::Direct;
    Ok(Row {
        case,
        chosen_mode: plan.mode,
        devices: plan.devices.len(),
        load_s,
        gbps: rate / 1e9,
        read_share: if from_disk { ceilings.disk } else { ceilings.page_cache }.map(|ceiling| rate / ceiling),
        copy_share: ceilings.copy.get(plan.devices.len() - 1).map(|ceiling| rate / ceiling),
        host_peak_bytes: growth.saturating_sub(in_ram.map(|it| it.weight_bytes).sum()),
        first_token_s,
    })
}

/// Runs `work`, and samples how far the resident set grows meanwhile.
fn with_peak_memory<T>(work: impl FnOnce() -> T) -> Result<(T, usize)> {
    let (before, done) = (resident_bytes(), AtomicBool::new(false));
    thread::scope(|scope| {
        let watcher = thread::Builder::new().spawn_scoped(scope, || {
            let mut peak = 0;
            while !done.load(Ordering::Relaxed) {
                thread::park_timeout(Duration::from_millis(20));
                peak = peak.max(resident_bytes());
            }
            peak
        })?;
        let result = work();
        done.store(true, Ordering::Relaxed);
        watcher.thread().unpark();
        Ok((result, watcher.join().unwrap_or(0).saturating_sub(before)))
    })
}

fn print(rows: &[Row], ceilings: &Ceilings) -> Result<()> {
    let percent = |share: Option<f64>| share.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share));
    let cells = rows.iter().map(|it| {
        let cache = ["warm", "cold", "untouched"][it.case.cache as usize];
        let mode = if it.case.mode == it.chosen_mode {
            it.case.mode.to_string()
        } else {
            format!("{} ({})", it.case.mode, it.chosen_mode)
        };
        let staging = if it.case.shared_host { "shared" } else { "separate" };
        let [load, rate, first] = [it.load_s, it.gbps, it.first_token_s].map(|figure| format!("{figure:.2}"));
        row![
            cache,
            it.devices,
            mode,
            staging,
            load,
            rate,
            percent(it.read_share),
            percent(it.copy_share),
            Size(it.host_peak_bytes),
            first
        ]
    });
    let header =
        ["cache", "devices", "mode", "staging", "seconds", "GB/s", "of read", "of copy", "host peak", "first token"];
    terminal::table(&header, cells)?;
    let reads = [("disk".to_owned(), ceilings.disk), ("page cache".to_owned(), ceilings.page_cache)];
    let copies = (1..).zip(&ceilings.copy).map(|(count, &rate)| (format!("copy to {count}"), Some(rate)));
    let known =
        reads.into_iter().chain(copies).filter_map(|(name, rate)| Some(format!("{name} {:.2} GB/s", rate? / 1e9)));
    match Vec::from_iter(known).join(", ") {
        none if none.is_empty() => Ok(()),
        list => Ok(terminal::out!("\nceilings: {list}")?),
    }
}
