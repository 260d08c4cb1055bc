//! Reads a GGUF into memory, loads it from there, and continues a prompt greedily.
//!
//!     from_memory MODEL PROMPT N

use std::{
    env,
    error::Error,
    fs,
    io::{self, Write},
    process::ExitCode,
};

use vkinfer::{GenerateOptions, LoadOptions, Model, Sampling, Source};

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let ([path, prompt, _], Some(Ok(count))) = (&arguments[..], arguments.get(2).map(|count| count.parse())) else {
        eprintln!("usage: from_memory MODEL PROMPT N");
        return ExitCode::from(2);
    };
    if let Err(error) = generate(path, prompt, count) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn generate(path: &str, prompt: &str, count: usize) -> Result<(), Box<dyn Error>> {
    let bytes = fs::read(path).map_err(|error| format!("{path}: {error}"))?;
    let model = Model::load(Source::memory(bytes), &LoadOptions::default())?;

    let mut options = GenerateOptions::default();
    options.max_tokens = Some(count);
    options.sampling = Sampling::greedy();
    let (prompt, mut stdout) = (model.tokenizer()?.encode_prompt(prompt)?, io::stdout());
    for piece in model.session()?.generate(&prompt, &options)? {
        write!(stdout, "{}", piece?)?;
        stdout.flush()?;
    }
    Ok(writeln!(stdout)?)
}
