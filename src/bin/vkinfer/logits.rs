//! `vkinfer logits`

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};

use crate::args::{self, ModelArgs};

#[derive(clap::Args)]
pub struct Args {
    /// Token ids, such as 1,2,3; none is added
    #[arg(long, required = true, value_delimiter = ',', value_name = "IDS", value_parser = |id: &str| id.trim().parse::<u32>())]
    tokens: Vec<u32>,
    /// Where to write an f32 array of shape [tokens, vocabulary]
    #[arg(long, value_name = "FILE.npy")]
    out: PathBuf,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn main(args: Args) -> Result<()> {
    let (file, gpus, ()) = args.model.open(|_| Ok(()))?;
    let mut options = args.model.options(&gpus);
    options.warm_up = Some(args.tokens.len());
    let mut session = args::load(file, options)?.session()?;
    let mut logits = Vec::new();
    session.feed_with_logits(&args.tokens, |row| logits.extend_from_slice(row))?;
    write_npy(&args.out, args.tokens.len(), &logits).map_err(|error| anyhow!("--out {}: {error}", args.out.display()))
}

fn write_npy(path: &Path, rows: usize, numbers: &[f32]) -> io::Result<()> {
    const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";
    // With the magic and its own length, this fills 128 bytes, so that the numbers are aligned.
    let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {})}}", numbers.len() / rows);
    let header = format!("{header:117}\n");
    let mut file = File::create(path)?;
    file.write_all(&[MAGIC, &(header.len() as u16).to_le_bytes(), header.as_bytes()].concat())?;
    file.write_all(bytemuck::cast_slice(numbers))
}
