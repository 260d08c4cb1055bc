//! `/v1/embeddings`

use std::num::NonZeroUsize;

use axum::response::Response;
use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use vkinfer::{Request, internal};

use super::{
    Loaded, Server,
    error::{ApiError, Result},
    generation,
    request::{self, Input, Inputs},
    routes::{self, Work},
    worker::{Place, Update},
};

const MAX_INPUTS: usize = 2048;
/// So many of one request's inputs are in the engine's queue at a time, which leaves others their turn.
const INPUTS_AT_ONCE: usize = 32;

#[derive(Deserialize)]
struct Body {
    input: Inputs,
    encoding_format: Option<Encoding>,
    dimensions: Option<NonZeroUsize>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

pub struct Embeddings {
    requests: Vec<Request>,
    encoding: Encoding,
    dimensions: Option<NonZeroUsize>,
}

pub fn read(_: &Server, loaded: &Loaded, body: &Json) -> Result<Work> {
    let Body { input, encoding_format, dimensions } = request::fields(body)?;
    let inputs = input.into_list();
    if inputs.len() > MAX_INPUTS {
        return Err(ApiError::invalid(format!("a request may have at most {MAX_INPUTS} inputs; send several")));
    }
    let requests = inputs.into_iter().map(|input| {
        let request = Request::embedding(match input {
            Input::Text(text) => loaded.model.encode_for_embedding(&text)?,
            Input::Tokens(tokens) => tokens,
        });
        internal::check_request(&request, loaded.context, loaded.vocabulary)?;
        Ok(request)
    });
    let encoding = encoding_format.unwrap_or(Encoding::Float);
    Ok(Work::Embed(Embeddings { requests: requests.collect::<Result<_>>()?, encoding, dimensions }))
}

impl Embeddings {
    pub async fn respond(self, server: &Server, place: Place) -> Result<Response> {
        let mut data = Vec::new();
        for requests in self.requests.chunks(INPUTS_AT_ONCE) {
            let submitted = requests.iter().map(|request| generation::submit(server, request.clone(), place.clone()));
            for mut updates in Vec::from_iter(submitted) {
                loop {
                    match generation::receive(&mut updates).await {
                        Update::Embedding(vector) => {
                            let embedding = self.encoded(vector)?;
                            data.push(json!({"object": "embedding", "index": data.len(), "embedding": embedding}));
                        }
                        Update::Text(..) => {}
                        Update::Finished(_) => break,
                        Update::Failed(error) => return Err(error),
                    }
                }
            }
        }
        let tokens: usize = self.requests.iter().map(|request| request.prompt.len()).sum();
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        Ok(routes::json_response(&json!({"object": "list", "data": data, "model": server.name, "usage": usage})))
    }

    fn encoded(&self, mut vector: Vec<f32>) -> Result<Json> {
        if let Some(dimensions) = self.dimensions {
            if dimensions.get() > vector.len() {
                return Err(ApiError::invalid(format!("dimensions may be at most {}", vector.len())));
            }
            vector.truncate(dimensions.get());
            let length = vector.iter().map(|number| number * number).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
            vector.iter_mut().for_each(|number| *number /= length);
        }
        Ok(match self.encoding {
            Encoding::Float => vector.into(),
            Encoding::Base64 => BASE64_STANDARD.encode(bytemuck::cast_slice::<f32, u8>(&vector)).into(),
        })
    }
}
