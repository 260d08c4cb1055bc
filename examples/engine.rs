//! Answers several questions at once, and prints each answer when it is whole.
//!
//!     engine MODEL QUESTION...

use std::{collections::BTreeMap, env, error::Error};

use vkinfer::{EngineOptions, Event, GenerateOptions, LoadOptions, Message, Model, Request};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let (path, questions) = arguments.split_first().ok_or("usage: engine MODEL QUESTION...")?;

    // More questions than this simply wait their turn.
    let mut options = LoadOptions::default();
    options.parallel = 8;
    let model = Model::load(path, &options)?;
    let mut engine = model.engine(&EngineOptions::default())?;

    let mut answers = BTreeMap::new();
    for question in questions {
        let prompt = model.tokenizer()?.encode_chat(&[Message::user(question)])?;
        let id = engine.add(Request::new(prompt, GenerateOptions::default()))?;
        answers.insert(id, format!("{question}\n"));
    }
    while !engine.is_idle() {
        for event in engine.step()? {
            let answer = answers.entry(event.request()).or_default();
            match event {
                Event::Token { text, .. } => answer.push_str(&text),
                Event::Finished { error: Some(error), .. } => return Err(error.into()),
                Event::Finished { text, .. } => println!("{answer}{text}\n"),
                _ => {}
            }
        }
    }
    Ok(())
}
