//! Output: results, notes, tables and progress bars.

use std::{
    fmt::Display,
    io::{self, Write},
    ops::ControlFlow,
};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use vkinfer::{OnProgress, Progress};

/// `println!` that returns its error, where that would panic.
macro_rules! out {
    ($($text:tt)*) => {{
        use std::io::Write as _;
        writeln!(std::io::stdout(), $($text)*)
    }};
}
pub(crate) use out;

/// A line on standard error.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", escape(&line.to_string()));
}

/// Text from a model or a driver, without the control characters that could drive a terminal.
pub fn escape(text: &str) -> String {
    let escaped = text.chars().map(|letter| match letter {
        '\n' | '\t' => letter.to_string(),
        _ if letter.is_control() => letter.escape_default().to_string(),
        _ => letter.to_string(),
    });
    escaped.collect()
}

pub fn json(value: &impl serde::Serialize) -> Result<()> {
    // JSON itself escapes only the control characters below the space.
    let mut text = serde_json::to_string_pretty(value)?;
    for control in '\u{7f}'..='\u{9f}' {
        if text.contains(control) {
            text = text.replace(control, &format!("\\u{:04x}", u32::from(control)));
        }
    }
    Ok(out!("{text}")?)
}

/// Columns of numbers are aligned to the right, and others to the left.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    let header = Vec::from_iter(header.iter().map(|title| title.to_string()));
    let rows = Vec::from_iter([header].into_iter().chain(rows));
    let column = |index: usize| rows.iter().map(move |row| row[index].as_str());
    let is_number = |cell: &str| cell == "-" || cell.starts_with(|letter: char| letter.is_ascii_digit());
    let layouts = Vec::from_iter((0..rows[0].len()).map(|index| {
        (column(index).map(|cell| cell.chars().count()).max().unwrap_or(0), column(index).skip(1).all(is_number))
    }));
    for row in &rows {
        let cells = row.iter().zip(&layouts).map(|(cell, &(width, numeric))| match numeric {
            true => format!("{cell:>width$}"),
            false => format!("{cell:width$}"),
        });
        out!("{}", escape(Vec::from_iter(cells).join("  ").trim_end()))?;
    }
    Ok(())
}

/// A row of a [`table`].
macro_rules! row {
    ($($cell:expr),* $(,)?) => {
        vec![$($cell.to_string()),*]
    };
}
pub(crate) use row;

/// A bar that appears with the first report and goes with the last. Only a terminal shows it.
pub fn progress_bar(action: &'static str) -> OnProgress {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {bytes}/{total_bytes} {msg}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = ProgressBar::hidden().with_style(style).with_prefix(action).with_finish(ProgressFinish::AndClear);
    let first = std::sync::OnceLock::new();
    OnProgress::new(move |Progress { done, total, .. }| {
        // A download that resumes does not start at zero.
        let start = *first.get_or_init(|| {
            bar.set_draw_target(ProgressDrawTarget::stderr());
            bar.set_length(total as u64);
            bar.reset_elapsed();
            done
        });
        bar.set_position(done as u64);
        bar.set_message(format!(
            "{:.2} GB/s",
            done.saturating_sub(start) as f64 / 1e9 / bar.elapsed().as_secs_f64().max(1e-3)
        ));
        if done == total {
            bar.finish_and_clear();
        }
        ControlFlow::Continue(())
    })
}

/// The same for work that goes in a few steps.
pub fn step_bar(action: &'static str) -> OnProgress {
    let style = ProgressStyle::with_template("{prefix} {wide_bar}").unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = ProgressBar::hidden().with_style(style).with_prefix(action).with_finish(ProgressFinish::AndClear);
    OnProgress::new(move |Progress { done, total, .. }| {
        if done == 0 {
            bar.set_draw_target(ProgressDrawTarget::stderr());
            bar.set_length(total as u64);
        }
        bar.set_position(done as u64);
        if done == total {
            bar.finish_and_clear();
        }
        ControlFlow::Continue(())
    })
}

/// A bar for a prompt that is long enough to wait for. It goes when it is dropped.
pub fn prompt_bar(tokens: usize) -> ProgressBar {
    const FEWEST_TOKENS: usize = 256;
    let style = ProgressStyle::with_template("reading the prompt {wide_bar} {pos}/{len} tokens");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = if tokens >= FEWEST_TOKENS { ProgressBar::new(tokens as u64) } else { ProgressBar::hidden() };
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
    bar.tick();
    bar
}
