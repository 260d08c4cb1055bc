//! Shows the library's `tracing` events, and writes its spans as a timeline.

use std::{fmt, fs::File, path::Path};

use anyhow::{Result, anyhow};
use tracing::{Event, Level, Subscriber, field::Field};
use tracing_chrome::{ChromeLayerBuilder, FlushGuard};
use tracing_subscriber::{Layer, filter::filter_fn, layer::Context, prelude::*};

use crate::{hints, terminal};

/// The timeline is complete once the guard is dropped.
pub fn start(verbosity: u8, trace: Option<&Path>) -> Result<Option<FlushGuard>> {
    let level = [Level::WARN, Level::INFO, Level::DEBUG][usize::from(verbosity).min(2)];
    let messages = Messages.with_filter(filter_fn(move |it| it.is_event() && *it.level() <= level));
    let file = trace.map(|path| File::create(path).map_err(|error| anyhow!("--trace {}: {error}", path.display())));
    let timeline =
        file.transpose()?.map(|file| ChromeLayerBuilder::new().writer(Lossy(file, false)).include_args(true).build());
    let (timeline, guard) = timeline.unzip();
    tracing_subscriber::registry().with(messages).with(timeline).try_init()?;
    Ok(guard)
}

struct Messages;

impl<S: Subscriber> Layer<S> for Messages {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let prefix = if *event.metadata().level() <= Level::WARN { "warning: " } else { "" };
        event.record(&mut |_: &Field, message: &dyn fmt::Debug| {
            let line = format!("{prefix}{message:?}");
            // The command line's own messages have their flags.
            terminal::note(if line.contains(" --") { line } else { hints::with_flags(&line) });
        });
    }
}

/// Warns once when the file cannot be written, where the timeline's writer would panic.
struct Lossy(File, bool);

impl std::io::Write for Lossy {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if let (Err(error), false) = (self.0.write_all(bytes), self.1) {
            terminal::note(format_args!("warning: the --trace file is incomplete: {error}"));
            self.1 = true;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
