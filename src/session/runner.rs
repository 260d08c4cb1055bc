//! Runs steps across the devices. It holds one session's KV cache, scratch and programs.

use std::{ops::Range, sync::Arc};

use super::{
    Canceller,
    chain::Chain,
    head::Head,
    lane::Lane,
    mesh::Mesh,
    stage::{Stage, Wanted},
};
use crate::{
    HostCompute, OnProgress, Result,
    arch::Network,
    backend::cpu::CpuBackend,
    load::Weights,
    offload::{Offload, Traffic},
    plan::{Placement, Sizes},
};

/// What all sessions of a model share.
pub(crate) struct Engine {
    pub network: Arc<Network>,
    pub placement: Placement,
    /// For each share, like the next two.
    pub weights: Vec<Weights>,
    /// Whether its device imports host memory.
    pub imports: Vec<bool>,
    pub host_compute: Vec<HostCompute>,
    pub cpu: Arc<CpuBackend>,
}

/// The embedding and the layers.
enum Body {
    Chain(Chain),
    Mesh(Mesh),
}

pub(crate) struct Runner {
    pub(super) sizes: Sizes,
    pub(super) vocabulary: usize,
    /// The rows of the smallest cache that wraps around, or else the context.
    ring: usize,
    body: Body,
    head: Head,
    offloads: Vec<Arc<Offload>>,
}

/// How far a feed has got.
pub(super) struct Fed {
    pub tokens: usize,
    /// Where the result for the last of them lies.
    pub last_row: usize,
    pub progress: Option<OnProgress>,
}

impl Fed {
    pub fn report(&self, total: usize) -> Result<()> {
        self.progress.as_ref().map_or(Ok(()), |progress| progress.report(self.tokens, total))
    }
}

/// Hears the logits at each position.
pub(super) type Listener<'a> = &'a mut dyn FnMut(&[f32]);

impl Runner {
    pub fn new(engine: &Engine) -> Result<Self> {
        let _span = tracing::info_span!("start session").entered();
        let Engine { network, placement: Placement { sizes, shares, joints, .. }, imports, .. } = engine;
        let lanes = (0..shares.len()).map(|index| Lane::new(engine, index)).collect::<Result<Vec<_>>>()?;
        let rings = network.graph.caches().map(|(_, heads)| heads.cache_rows(sizes.context, sizes.batch));
        Ok(Self {
            sizes: *sizes,
            vocabulary: network.vocabulary(),
            ring: rings.min().unwrap_or(sizes.context),
            body: match joints.is_empty() {
                true => Body::Chain(Chain::new(&lanes, imports, *sizes)?),
                false => Body::Mesh(Mesh::new(&network.graph, joints, &lanes, imports, *sizes)?),
            },
            head: Head::new(&lanes, *sizes)?,
            offloads: lanes.into_iter().map(|lane| lane.offload).collect(),
        })
    }

    /// Compiles what a prompt of this length needs, and what decoding does.
    pub fn warm_up(&mut self, prompt: usize) -> Result<()> {
        let _span = tracing::info_span!("warm up").entered();
        for tokens in [self.step_size(prompt).min(prompt.max(1)), 1] {
            let wanted = self.wanted_unless_heard(tokens);
            match &mut self.body {
                Body::Chain(chain) => chain.warm_up(tokens, wanted)?,
                Body::Mesh(mesh) => mesh.warm_up(tokens, wanted)?,
            }
        }
        self.head.warm_up()
    }

    /// Whether the caches still hold what a step at `position` looks back on, after positions up to
    /// `written` have been stored.
    pub(super) fn can_resume(&self, position: usize, written: usize) -> bool {
        written <= self.ring || position + self.sizes.batch >= written
    }

    /// Takes tokens through all layers. The last device may still be at work on return.
    pub(super) fn feed(
        &mut self,
        position: usize,
        tokens: &[u32],
        canceller: &Canceller,
        mut listener: Option<Listener<'_>>,
        fed: &mut Fed,
    ) -> Result<()> {
        let (size, unheard) = (self.step_size(tokens.len()), listener.is_none());
        let wanted = if unheard { self.wanted_unless_heard(tokens.len().min(size)) } else { Wanted::AllRows };
        let (Self { body, head, sizes, vocabulary, .. }, mut logits) = (self, Vec::new());
        let mut done = |step: usize| {
            fed.tokens += step;
            fed.last_row = step - 1;
            let Some(listener) = &mut listener else { return fed.report(tokens.len()) };
            for rows in (0..step).step_by(sizes.logit_rows).map(|first| first..step.min(first + sizes.logit_rows)) {
                head.start(&rows, None).and_then(|()| head.collect(&rows, None, &mut logits))?;
                logits.chunks(*vocabulary).for_each(&mut **listener);
            }
            fed.report(tokens.len())
        };
        match body {
            Body::Chain(chain) if !unheard || tokens.len() > size => {
                chain.pipeline(position, tokens, wanted, canceller, &mut done)?
            }
            _ => {
                for (position, step) in (position..).step_by(size).zip(tokens.chunks(size)) {
                    let _span = tracing::debug_span!("step", position, tokens = step.len()).entered();
                    canceller.check()?;
                    match body {
                        Body::Chain(chain) => chain.step(position, step, wanted)?,
                        Body::Mesh(mesh) => mesh.step(position, step, wanted)?,
                    }
                    done(step.len())?;
                }
            }
        }
        if wanted == Wanted::LastRow {
            if let Body::Chain(chain) = body {
                chain.finish_row(fed.last_row)?;
            }
            fed.last_row = 0;
        }
        Ok(())
    }

    /// See [`Head::collect`]. The rows are of the last step.
    pub(super) fn head(&mut self, rows: Range<usize>, top_k: Option<usize>, out: &mut Vec<f32>) -> Result<()> {
        let _span = tracing::debug_span!("head").entered();
        self.head.start(&rows, top_k)?;
        self.wait()?;
        self.head.collect(&rows, top_k, out)
    }

    pub(super) fn wait(&mut self) -> Result<()> {
        match &mut self.body {
            Body::Chain(chain) => chain.stages().try_for_each(Stage::wait),
            Body::Mesh(mesh) => mesh.stages().try_for_each(Stage::wait),
        }
    }

    pub(super) fn traffic(&self) -> Traffic {
        self.offloads.iter().map(|it| it.traffic()).fold(Traffic::default(), |a, b| Traffic {
            uploaded_bytes: a.uploaded_bytes + b.uploaded_bytes,
            expert_lookups: a.expert_lookups + b.expert_lookups,
            expert_hits: a.expert_hits + b.expert_hits,
        })
    }

    /// Without a listener, only the last row's logits can be asked for.
    fn wanted_unless_heard(&self, step: usize) -> Wanted {
        let has_tail = match &self.body {
            Body::Chain(chain) => chain.has_tail(),
            Body::Mesh(mesh) => mesh.has_tail(),
        };
        if has_tail && step > 1 { Wanted::LastRow } else { Wanted::AllRows }
    }

    fn step_size(&self, tokens: usize) -> usize {
        match &self.body {
            Body::Chain(chain) => chain.step_size(tokens),
            Body::Mesh(_) => self.sizes.batch,
        }
    }
}
