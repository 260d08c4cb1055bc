//! The routes, the reading of a request's body, and the answers that need no engine.

use std::sync::Arc;

use axum::{
    Router,
    body::{self, Body},
    extract::{Request, State},
    http::{StatusCode, Uri, header},
    middleware,
    response::{IntoResponse, Response},
    routing::{MethodRouter, get, post},
};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use vkinfer::internal::{self, Size};

use super::{
    Loaded, Server, chat_completions, completions,
    embeddings::{self, Embeddings},
    error::{ApiError, Result, Shape},
    generation::Job,
    guard, messages, metrics, request, responses,
};

const MAX_BODY_BYTES: usize = 32 << 20;

/// What a request has been turned into.
pub enum Work {
    Done(Json),
    Generate(Box<Job>),
    Embed(Embeddings),
}

/// Reads a request's body. It may take long, and runs on one of the threads that make prompts.
type Reader = fn(&Server, &Loaded, &Json) -> Result<Work>;

pub fn router(server: Arc<Server>) -> Router {
    Router::new()
        .route("/v1/chat/completions", posting(chat_completions::read))
        .route("/v1/completions", posting(completions::read))
        .route("/v1/embeddings", posting(embeddings::read))
        .route("/v1/responses", posting(responses::read))
        .route("/v1/messages", posting(messages::read))
        .route("/v1/messages/count_tokens", posting(messages::count_tokens))
        .route("/tokenize", posting(tokenize))
        .route("/detokenize", posting(detokenize))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/health", get(health))
        .route("/metrics", get(report_metrics))
        .fallback(async |uri: Uri| no_route(StatusCode::NOT_FOUND, &uri, "there is no such route"))
        .method_not_allowed_fallback(async |uri: Uri| {
            no_route(StatusCode::METHOD_NOT_ALLOWED, &uri, "this route takes another method")
        })
        .layer(middleware::from_fn_with_state(server.clone(), guard::check))
        .with_state(server)
}

pub fn json_response(value: &Json) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

fn no_route(status: StatusCode, uri: &Uri, problem: &str) -> Response {
    ApiError::new(status, format!("{}: {problem}", uri.path())).response(Shape::of_path(uri.path()))
}

fn posting(read: Reader) -> MethodRouter<Arc<Server>> {
    post(async move |State(server): State<Arc<Server>>, request: Request| {
        let shape = Shape::of_path(request.uri().path());
        answer(server, request, read).await.unwrap_or_else(|error| error.response(shape))
    })
}

async fn answer(server: Arc<Server>, request: Request, read: Reader) -> Result<Response> {
    if request.headers().get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(ApiError::unsupported("a compressed body"));
    }
    // The place is taken first, so that the bodies in memory are bounded too.
    let place = server.places.clone().try_acquire_owned().map(Arc::new);
    let place =
        place.map_err(|_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again shortly"))?;
    let body = tokio::time::timeout(server.timeout, read_body(request.into_body())).await;
    let body = body.map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body took too long to arrive"))??;

    let shared = server.clone();
    // A client that leaves cannot stop this, and so keeps its place until the end of it.
    let preparation = tokio::task::spawn_blocking(move || {
        let work = parse(&body)
            .and_then(|json| read(&shared, shared.loaded.read().as_ref().ok_or_else(ApiError::unavailable)?, &json));
        (work, place)
    });
    let failed = |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the request could not be prepared");
    let (work, place) = preparation.await.map_err(failed)?;
    match work? {
        Work::Done(value) => Ok(json_response(&value)),
        Work::Generate(job) => job.respond(&server, place).await,
        Work::Embed(embeddings) => embeddings.respond(&server, place).await,
    }
}

async fn read_body(body: Body) -> Result<body::Bytes> {
    let too_large = || {
        let limit = Size(MAX_BODY_BYTES);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over the limit of {limit}; shorten it"))
    };
    if body::HttpBody::size_hint(&body).lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    body::to_bytes(body, MAX_BODY_BYTES).await.map_err(|error| match error.into_inner() {
        error if error.is::<http_body_util::LengthLimitError>() => too_large(),
        _ => ApiError::invalid("the body is incomplete"),
    })
}

fn parse(body: &[u8]) -> Result<Json> {
    // As `curl -d @file` sends a file that PowerShell has saved.
    let text = internal::decode_text(body).map_err(|problem| ApiError::invalid(format!("the body {problem}")))?;
    match serde_json::from_str(&text) {
        Ok(Json::Object(fields)) => Ok(Json::Object(fields)),
        Ok(_) => Err(ApiError::invalid("the body must be a JSON object")),
        Err(error) => Err(ApiError::invalid(format!("the body is not valid JSON: {error}"))),
    }
}

async fn health(State(server): State<Arc<Server>>) -> Response {
    match server.context() {
        Some(_) => json_response(&json!({"status": "ok"})),
        None => ApiError::unavailable().response(Shape::OpenAi),
    }
}

async fn report_metrics(State(server): State<Arc<Server>>) -> Response {
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], server.metrics.text()).into_response()
}

/// With the fields of both OpenAI and Anthropic, which share this route.
fn description(server: &Server) -> Json {
    json!({
        "id": server.name, "object": "model", "created": 0, "owned_by": "vkinfer", "max_model_len": server.context(),
        "type": "model", "display_name": server.name, "created_at": "1970-01-01T00:00:00Z",
    })
}

async fn models(State(server): State<Arc<Server>>) -> Response {
    json_response(&json!({"object": "list", "data": [description(&server)], "has_more": false}))
}

/// Every name means the one model, as in a request.
async fn model(State(server): State<Arc<Server>>) -> Response {
    json_response(&description(&server))
}

/// With the fields of llama-server, and vLLM's names for them.
#[derive(Deserialize)]
struct Tokenize {
    #[serde(alias = "prompt")]
    content: String,
    #[serde(alias = "add_special_tokens")]
    add_special: Option<bool>,
    parse_special: Option<bool>,
}

fn tokenize(_: &Server, loaded: &Loaded, body: &Json) -> Result<Work> {
    let Tokenize { content, add_special, parse_special } = request::fields(body)?;
    let tokenizer = loaded.model.tokenizer()?;
    let mut tokens = match parse_special {
        Some(false) => tokenizer.encode(&content)?,
        _ => tokenizer.encode_with_controls(&content)?,
    };
    if let Some(begin) =
        tokenizer.begin_token().filter(|begin| add_special == Some(true) && tokens.first() != Some(begin))
    {
        tokens.insert(0, begin);
    }
    Ok(Work::Done(json!({"count": tokens.len(), "tokens": tokens})))
}

#[derive(Deserialize)]
struct Detokenize {
    tokens: Vec<u32>,
}

fn detokenize(_: &Server, loaded: &Loaded, body: &Json) -> Result<Work> {
    let Detokenize { tokens } = request::fields(body)?;
    let tokenizer = loaded.model.tokenizer()?;
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= loaded.vocabulary) {
        return Err(ApiError::invalid(format!("there is no token {token}; the model has {}", loaded.vocabulary)));
    }
    let bytes = Vec::from_iter(tokens.iter().flat_map(|&token| internal::token_bytes(tokenizer, token)).copied());
    Ok(Work::Done(json!({"content": String::from_utf8_lossy(&bytes)})))
}
