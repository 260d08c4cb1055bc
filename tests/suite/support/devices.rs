//! Devices under validation, and devices that are made to misbehave.

use std::{
    collections::BTreeMap,
    ops::{Deref, Range},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use vkinfer::{
    Error, HostRegion, Result,
    backend::{
        Backend, BatchProgram, Bindings, Buffer, Capabilities, Pending, Pools, Program, Step, Transfer,
        cpu::CpuBackend,
        vulkan::{self, Validation, VulkanBackend, VulkanOptions},
    },
    graph::{Graph, Op},
};

/// Fails the test when it is dropped, if the validation layer has said anything.
pub struct Validated(Validation);

impl Validated {
    pub fn new() -> Self {
        Self(Validation::default())
    }

    pub fn options(&self, devices: &str) -> VulkanOptions {
        let mut options = VulkanOptions::default();
        (options.devices, options.validation, options.cache_folder) =
            (Some(devices.into()), Some(self.0.clone()), None);
        options
    }
}

impl Drop for Validated {
    fn drop(&mut self) {
        let messages = self.0.take_messages();
        assert!(messages.is_empty() || std::thread::panicking(), "validation: {messages:#?}");
    }
}

/// The devices go first, so that the layer's report of leaks is heard too.
pub struct Gpus {
    list: Vec<Arc<VulkanBackend>>,
    _validated: Validated,
}

impl Gpus {
    pub fn open(count: usize) -> Self {
        let validated = Validated::new();
        let list = vulkan::open(&validated.options(&"0,1,2"[..2 * count - 1])).expect("run the tests with ./dev test");
        Self { list, _validated: validated }
    }

    pub fn altered(&self, alter: impl Fn(usize, &mut Altered)) -> Vec<Arc<Altered>> {
        self.list.iter().enumerate().map(|(index, gpu)| Altered::new(gpu.clone(), |it| alter(index, it))).collect()
    }
}

impl Deref for Gpus {
    type Target = [Arc<VulkanBackend>];

    fn deref(&self) -> &Self::Target {
        &self.list
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Imports {
    Anything,
    /// Like RADV, it refuses file mappings.
    Writable,
    /// It passes a probe, and refuses more than this many bytes.
    UpTo(usize),
    /// It reports success, and imports other memory.
    Lies,
    Nothing,
}

/// A device with other limits and habits, which keeps a log.
pub struct Altered {
    inner: Arc<dyn Backend>,
    pub capabilities: Capabilities,
    pub memory: usize,
    pub host_memory: usize,
    pub speed: Option<f64>,
    pub imports: Imports,
    /// The operations that it declares it lacks.
    pub lacks: fn(&Op) -> bool,
    /// Otherwise it is given them as a backend of version 0.1.0 is.
    pub has_batches: bool,
    pub forgets_position: bool,
    pub extra_scratch: fn(&Graph) -> usize,
    /// Like RADV, whose submissions walk the pages of the imports that they name.
    pub imports_slow_copies: bool,
    /// Hears how many steps have been submitted, before each.
    pub on_submit: Option<Arc<dyn Fn(usize) + Send + Sync>>,
    submitted: Arc<AtomicUsize>,
    pub memory_of_measurements: Mutex<BTreeMap<String, f64>>,
    /// The allocation, import, copy or compilation that fails, counting from one.
    pub failing_call: usize,
    pub calls: AtomicUsize,
    pub allocated: AtomicUsize,
    pub host_allocated: AtomicUsize,
    pub copied: AtomicUsize,
    pub compiled: AtomicUsize,
    /// The tokens and the matrix products of each program.
    pub programs: Mutex<Vec<(usize, usize)>>,
    /// Addresses.
    pub imported: Mutex<Vec<Range<usize>>>,
}

impl Altered {
    pub fn new(inner: Arc<dyn Backend>, alter: impl FnOnce(&mut Self)) -> Arc<Self> {
        let (calls, allocated, host_allocated, copied, compiled, imported) = Default::default();
        let (capabilities, memory, imports) = (inner.capabilities().clone(), 1 << 30, Imports::Anything);
        let mut it = Self {
            inner,
            capabilities,
            memory,
            imports,
            lacks: |_| false,
            has_batches: false,
            forgets_position: false,
            extra_scratch: |_| 0,
            host_memory: usize::MAX,
            speed: None,
            imports_slow_copies: false,
            on_submit: None,
            submitted: Arc::default(),
            memory_of_measurements: Mutex::default(),
            failing_call: 0,
            calls,
            allocated,
            host_allocated,
            copied,
            compiled,
            programs: Mutex::default(),
            imported,
        };
        alter(&mut it);
        if it.imports == Imports::Nothing {
            it.capabilities.import_alignment = None;
        }
        Arc::new(it)
    }

    /// The plain CPU backend, passed off as a card with this much memory.
    pub fn card(memory: usize, alter: impl FnOnce(&mut Self)) -> Arc<Self> {
        Self::new(Arc::new(CpuBackend::reference()), |it| {
            (it.memory, it.capabilities.unified_memory) = (memory, false);
            alter(it);
        })
    }

    fn call(&self) -> Result<()> {
        match self.calls.fetch_add(1, Relaxed) + 1 == self.failing_call {
            true => Err(Error::out_of_device_memory(&self.capabilities.name, "failing on purpose")),
            false => Ok(()),
        }
    }
}

pub fn cards(memories: &[usize]) -> Vec<Arc<Altered>> {
    memories.iter().map(|&memory| Altered::card(memory, |_| {})).collect()
}

struct Overheard {
    program: Box<dyn Program>,
    listener: Box<dyn Fn() + Send>,
    forgets_position: bool,
}

impl Pending for Overheard {
    fn wait(&mut self) -> Result<()> {
        self.program.wait()
    }
}

impl Program for Overheard {
    fn submit(&mut self, step: Step<'_>) -> Result<()> {
        (self.listener)();
        self.program.submit(if self.forgets_position { Step::new(0, step.tokens) } else { step })
    }
}

impl Backend for Altered {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn supports_op(&self, op: &Op) -> bool {
        !(self.lacks)(op)
    }

    fn supports_batches(&self) -> bool {
        self.has_batches
    }

    fn compile_batched(&self, graph: &Graph, bindings: &Bindings, pools: &Pools) -> Result<Box<dyn BatchProgram>> {
        self.call()?;
        self.inner.compile_batched(graph, bindings, pools)
    }

    fn free_memory(&self) -> usize {
        self.memory
    }

    fn free_host_memory(&self) -> usize {
        self.host_memory
    }

    fn measure_speed(&self) -> Option<f64> {
        self.speed
    }

    fn remember(&self, key: &str, value: f64) -> Result<()> {
        self.memory_of_measurements.lock().unwrap().insert(key.into(), value);
        Ok(())
    }

    fn recall(&self, key: &str) -> Option<f64> {
        self.memory_of_measurements.lock().unwrap().get(key).copied()
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        assert!(bytes <= self.capabilities.max_buffer);
        self.call()?;
        self.allocated.fetch_add(bytes, Relaxed);
        self.inner.allocate(bytes)
    }

    fn allocate_host(&self, bytes: usize) -> Result<Buffer> {
        self.call()?;
        self.host_allocated.fetch_add(bytes, Relaxed);
        self.inner.allocate_host(bytes)
    }

    fn import(&self, region: &HostRegion) -> Result<Buffer> {
        self.call()?;
        let (start, len) = (region.as_ptr().addr(), region.len());
        match self.imports {
            Imports::Anything => {}
            Imports::Writable if region.is_writable() => {}
            Imports::UpTo(limit) if len <= limit => {}
            Imports::Lies => return self.inner.import(&HostRegion::allocate(len, 1)?),
            _ => return Err(Error::import_refused(&self.capabilities.name, "not this kind")),
        }
        assert!(
            (start | len) % self.capabilities.import_alignment.unwrap() == 0 && len <= self.capabilities.max_buffer
        );
        self.imported.lock().unwrap().push(start..start + len);
        self.inner.import(region)
    }

    fn copy(&self, transfers: &[Transfer]) -> Result<Box<dyn Pending>> {
        self.call()?;
        let reads_a_large_import = |transfer: &Transfer| {
            let address = transfer.from.host().map_or(0, |host| host.as_ptr().addr());
            self.imported.lock().unwrap().iter().any(|it| it.len() > 100_000 && it.contains(&address))
        };
        if self.imports_slow_copies && transfers.iter().any(reads_a_large_import) {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        self.copied.fetch_add(transfers.iter().map(|it| it.from.len()).sum(), Relaxed);
        self.inner.copy(transfers)
    }

    fn scratch_bytes(&self, graph: &Graph, tokens: usize) -> usize {
        self.inner.scratch_bytes(graph, tokens) + (self.extra_scratch)(graph)
    }

    fn compile(&self, graph: &Graph, bindings: &Bindings) -> Result<Box<dyn Program>> {
        assert!(bindings.weights.values().flatten().all(|shard| shard.buffer.len() <= self.capabilities.max_binding));
        assert!(bindings.scratch.len() >= self.scratch_bytes(graph, bindings.tokens));
        self.call()?;
        self.compiled.fetch_add(1, Relaxed);
        let products = graph.nodes().iter().filter(|node| matches!(node.op, Op::MatMul { .. })).count();
        self.programs.lock().unwrap().push((bindings.tokens, products));
        let (submitted, listener) = (self.submitted.clone(), self.on_submit.clone());
        let count = move || listener.iter().for_each(|listener| listener(submitted.fetch_add(1, Relaxed) + 1));
        let program = self.inner.compile(graph, bindings)?;
        Ok(Box::new(Overheard { program, listener: Box::new(count), forgets_position: self.forgets_position }))
    }
}
