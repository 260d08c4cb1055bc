//! Places barriers from the byte ranges that commands share, and paces submissions.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::kernel::Dispatch;
use crate::backend::{Buffer, Transfer};

/// The least that Vulkan guarantees for one dispatch.
const MAX_GROUPS: usize = 65_535;
/// Watchdogs reset a device after 2 s.
const SUBMISSION: Duration = Duration::from_millis(100);
/// Cutting a dispatch leaves the device idle at each cut, so it gets more time.
const DISPATCH: Duration = Duration::from_millis(400);

#[derive(Clone)]
pub(super) enum Command {
    Copy(Transfer),
    Dispatch(Dispatch),
}

impl Command {
    pub fn as_dispatch(&self) -> Option<&Dispatch> {
        match self {
            Self::Dispatch(dispatch) => Some(dispatch),
            Self::Copy(_) => None,
        }
    }

    /// What it writes.
    pub fn outputs(&self) -> &[Buffer] {
        match self {
            Self::Copy(transfer) => std::slice::from_ref(&transfer.to),
            Self::Dispatch(dispatch) => &dispatch.outputs,
        }
    }

    /// The parts that it must run in, where a submission may cost `budget`.
    pub fn cuts(&self, budget: f64) -> usize {
        let cost = self.as_dispatch().map_or(0.0, |dispatch| dispatch.cost);
        (cost / (budget * DISPATCH.div_duration_f64(SUBMISSION))).ceil().max(1.0) as usize
    }
}

/// A command, or some of a dispatch's workgroups.
pub(super) struct Slot {
    pub command: usize,
    pub groups: Range<usize>,
    pub after_barrier: bool,
}

/// What goes into one command buffer.
#[derive(Default)]
pub(super) struct Segment {
    pub slots: Vec<Slot>,
    pub cost: f64,
}

/// How fast a device has got through its work, in multiply-adds a second.
pub(super) struct Pace {
    rate: Mutex<f64>,
    last_end: Mutex<Instant>,
}

impl Default for Pace {
    /// As slow as an old integrated GPU, until measured.
    fn default() -> Self {
        Self { rate: Mutex::new(1e11), last_end: Mutex::new(Instant::now()) }
    }
}

impl Pace {
    /// So slow that even tiny work is cut.
    #[cfg(test)]
    pub fn crawling() -> Self {
        Self { rate: Mutex::new(1e6), ..Self::default() }
    }

    /// The most that one submission may cost.
    pub fn budget(&self) -> f64 {
        *self.rate.lock() * SUBMISSION.as_secs_f64()
    }

    /// For a run that has just ended: its time, less any that it stood behind the one before.
    pub fn time_alone(&self, submitted: Instant) -> Duration {
        let mut last_end = self.last_end.lock();
        let start = submitted.max(std::mem::replace(&mut *last_end, Instant::now()));
        last_end.duration_since(start)
    }

    /// A run of known cost counts if it was long, or was allowed to be: a short one shows mostly overhead.
    /// The pace drops at once and rises by steps, since kernels differ in their efficiency.
    pub fn observe(&self, cost: f64, elapsed: Duration) {
        let mut pace = self.rate.lock();
        if cost > 0.0 && elapsed > SUBMISSION || cost > *pace * SUBMISSION.as_secs_f64() {
            *pace = (cost / elapsed.as_secs_f64()).max(1e9).min(*pace * 4.0);
        }
    }
}

/// Cuts `commands` into segments that each cost about `budget` at most.
pub(super) fn schedule(commands: &[Command], budget: f64) -> Vec<Segment> {
    let mut segments = Vec::new();
    let mut segment = Segment::default();
    let mut hazards = Hazards::default();
    for (index, command) in commands.iter().enumerate() {
        let (groups, cost) = match command {
            Command::Copy(_) => (1, 0.0),
            Command::Dispatch(dispatch) => (dispatch.groups, dispatch.cost),
        };
        let run = groups.div_ceil(command.cuts(budget)).clamp(1, MAX_GROUPS);
        for first in (0..groups).step_by(run) {
            let part = first..groups.min(first + run);
            let cost = cost * part.len() as f64 / groups as f64;
            if segment.cost > 0.0 && cost > 0.0 && segment.cost + cost > budget {
                segments.push(std::mem::take(&mut segment));
            }
            // The first barrier orders this program after earlier ones, which share its scratch.
            let after_barrier = hazards.admit(command) || (index, first) == (0, 0);
            segment.slots.push(Slot { command: index, groups: part, after_barrier });
            segment.cost += cost;
        }
    }
    segments.push(segment);
    segments
}

/// What has been read and written since the last barrier.
#[derive(Default)]
struct Hazards<'a> {
    reads: Vec<&'a Buffer>,
    writes: Vec<&'a Buffer>,
}

impl<'a> Hazards<'a> {
    /// Returns whether a barrier must come before `command`.
    fn admit(&mut self, command: &'a Command) -> bool {
        let (reads, writes): (Vec<_>, Vec<_>) = match command {
            Command::Copy(Transfer { from, to }) => (vec![from], vec![to]),
            Command::Dispatch(dispatch) => (dispatch.reads().collect(), dispatch.outputs.iter().collect()),
        };
        let clash = |ours: &[&Buffer], theirs: &[&Buffer]| ours.iter().any(|a| theirs.iter().any(|b| a.overlaps(b)));
        let needed = clash(&reads, &self.writes) || clash(&writes, &self.writes) || clash(&writes, &self.reads);
        if needed {
            *self = Self::default();
        }
        self.reads.extend(reads);
        self.writes.extend(writes);
        needed
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::{super::kernel::Kernel, *};

    fn commands(uses: &[(usize, usize)], groups: usize, cost: f64) -> Vec<Command> {
        let memory = Buffer::on_device(Arc::new(()), 1000);
        let range = |index: usize| vec![memory.slice(index * 100, 100).unwrap()];
        let dispatch = |&(read, write)| Dispatch::new(Kernel::new("any", 1), groups, vec![], range(read), range(write));
        uses.iter().map(|it| Command::Dispatch(Dispatch { cost, ..dispatch(it) })).collect()
    }

    #[test]
    fn barriers_stand_only_between_commands_that_share_bytes() {
        let uses = [(0, 1), (0, 2), (1, 3), (4, 1), (5, 1), (5, 6)];
        let segments = schedule(&commands(&uses, 1, 0.0), 1.0);
        let barriers: Vec<_> = segments[0].slots.iter().map(|slot| slot.after_barrier).collect();
        assert_eq!(barriers, [true, false, true, true, true, false]);
    }

    #[test]
    fn work_is_cut_to_the_budget_and_to_the_workgroup_limit() {
        assert_eq!(schedule(&commands(&[(0, 1); 10], 8, 30.0), 100.0).len(), 4);
        let groups = |segments: Vec<Segment>| -> Vec<_> {
            segments.into_iter().flat_map(|segment| segment.slots).map(|slot| slot.groups).collect()
        };
        assert_eq!(groups(schedule(&commands(&[(0, 1)], 90, 1000.0), 100.0)), [0..30, 30..60, 60..90]);
        assert_eq!(groups(schedule(&commands(&[(0, 1)], 70_000, 1.0), 100.0)), [0..65_535, 65_535..70_000]);
    }

    #[test]
    fn the_budget_follows_measured_time() {
        let pace = Pace::default();
        pace.observe(1e6, Duration::from_millis(1));
        pace.observe(0.0, Duration::from_secs(1));
        assert_eq!(pace.budget(), 1e10);
        pace.observe(2e10, Duration::from_secs(2));
        assert_eq!(pace.budget(), 1e9);
        pace.observe(2e10, Duration::from_millis(1));
        assert_eq!(pace.budget(), 4e9);
    }
}
