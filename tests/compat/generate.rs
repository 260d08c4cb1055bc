//! Answers a question with a model on this machine's GPUs.
//!
//!     generate MODEL QUESTION

use std::{env, error::Error, io::Write};

use vkinfer::{GenerateOptions, LoadOptions, Message, Model};

fn main() -> Result<(), Box<dyn Error>> {
    let [path, question] = Vec::from_iter(env::args().skip(1)).try_into().or(Err("usage: generate MODEL QUESTION"))?;

    let model = Model::load(path, &LoadOptions::default())?;
    let prompt = model.tokenizer()?.encode_chat(&[Message::user(question)])?;
    let mut stdout = std::io::stdout();
    for piece in model.session()?.generate(&prompt, &GenerateOptions::default())? {
        write!(stdout, "{}", piece?)?;
        stdout.flush()?;
    }
    Ok(writeln!(stdout)?)
}
