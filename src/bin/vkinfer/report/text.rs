//! A report as people read it.

use anyhow::Result;
use serde_json::Value;
use vkinfer::internal::Size;

use super::{Report, Section, child::Status};
use crate::terminal::{self, escape, out};

pub fn print(report: &Report) -> Result<()> {
    let Report { version, system, cores, seconds, .. } = report;
    let free = Size(report.free_ram_bytes);
    out!("vkinfer {version} on {system}, with {cores} cores and {free} of free RAM, in {seconds:.0} s")?;
    for Section { part, devices, outcome } in &report.parts {
        let devices = String::from_iter(devices.iter().map(|index| format!(", device {index}")));
        let status = match outcome.status {
            Status::Complete => "",
            Status::CutShort => ": cut short",
            Status::Failed => ": FAILED",
        };
        out!("\n== {}{devices}{status} ({:.1} s)", part.name(), outcome.seconds)?;
        for message in &outcome.messages {
            out!("{}", escape(message))?;
        }
        for (key, value) in &outcome.results {
            print_result(key, value)?;
        }
    }
    Ok(())
}

/// A list of objects is a table, and anything else is a line for each value.
fn print_result(key: &str, value: &Value) -> Result<()> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let Some(Value::Object(first)) = values.first() else {
        return values.iter().try_for_each(|value| Ok(out!("{}: {}", title(key), escape(&cell(key, value)))?));
    };
    let titles = Vec::from_iter(first.keys().map(|key| title(key)));
    let rows = values.iter().map(|row| first.keys().map(|key| cell(key, &row[key])).collect());
    terminal::table(&Vec::from_iter(titles.iter().map(String::as_str)), rows)
}

fn title(key: &str) -> String {
    let words = key.trim_end_matches("_bytes").split('_').map(|word| match word {
        "gbps" => "GB/s",
        "gflops" => "GFLOP/s",
        "tps" => "tokens/s",
        word => word,
    });
    Vec::from_iter(words).join(" ")
}

/// The end of a key tells its unit.
fn cell(key: &str, value: &Value) -> String {
    match (value, value.as_f64()) {
        (Value::Null, _) => "-".into(),
        (Value::Bool(yes), _) => if *yes { "yes" } else { "no" }.into(),
        (Value::String(text), _) => text.clone(),
        (_, Some(bytes)) if key.ends_with("_bytes") => Size(bytes as usize).to_string(),
        (_, Some(share)) if key.ends_with("_share") => format!("{:.0}%", 100.0 * share),
        (_, Some(number)) if value.is_f64() => format!("{number:.2}"),
        _ => value.to_string(),
    }
}
