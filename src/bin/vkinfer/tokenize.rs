//! `vkinfer tokenize`

use anyhow::Result;
use vkinfer::internal::{self};

use crate::{input, model_name::ModelName, terminal::out};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelName,
}

pub fn main(Args { model }: Args) -> Result<()> {
    input::claim_stdin(&model, "the text", "give the model as a file")?;
    let tokenizer = internal::open_tokenizer(model.header_source()?, model.pre_tokenizer.as_deref())?;
    Ok(out!("{}", serde_json::to_string(&tokenizer.encode_with_controls(&input::read_stdin()?)?)?)?)
}
