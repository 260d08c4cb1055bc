//! What a client is told when its request fails, in the shape of its protocol.

use axum::{
    http::{HeaderValue, StatusCode, header},
    response::Response,
};
use serde_json::{Value as Json, json};
use vkinfer::Error;

use super::routes;

pub type Result<T> = std::result::Result<T, ApiError>;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    OpenAi,
    Anthropic,
}

impl Shape {
    pub fn of_path(path: &str) -> Self {
        if path.starts_with("/v1/messages") { Self::Anthropic } else { Self::OpenAi }
    }
}

#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    /// OpenAI's name for the cause, where its clients act on it.
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), code: None }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// For something that a protocol has, and that would change the answer.
    pub fn unsupported(what: &str) -> Self {
        Self::invalid(format!("{what} is not supported by this server; leave it out"))
    }

    pub fn unavailable() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the model is being loaded; try again shortly")
    }

    pub fn body(&self, shape: Shape) -> Json {
        let kind = match (self.status.as_u16(), shape) {
            (401, _) => "authentication_error",
            (403, _) => "permission_error",
            (404, _) => "not_found_error",
            (413, Shape::Anthropic) => "request_too_large",
            (429, _) => "rate_limit_error",
            (503, Shape::Anthropic) => "overloaded_error",
            (500.., Shape::Anthropic) => "api_error",
            (500.., Shape::OpenAi) => "server_error",
            _ => "invalid_request_error",
        };
        match shape {
            Shape::OpenAi => {
                json!({"error": {"message": self.message, "type": kind, "param": null, "code": self.code}})
            }
            Shape::Anthropic => json!({"type": "error", "error": {"type": kind, "message": self.message}}),
        }
    }

    pub fn response(&self, shape: Shape) -> Response {
        let mut response = routes::json_response(&self.body(shape));
        *response.status_mut() = self.status;
        if [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE].contains(&self.status) {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

/// A client learns nothing of the server's files and devices.
impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            // Agents shorten their history when they see these words, or this code.
            Error::ContextFull { needed, context, .. } => Self {
                code: Some("context_length_exceeded"),
                ..Self::invalid(format!("prompt is too long: {needed} tokens > {context} maximum context length"))
            },
            Error::InvalidInput { problem, .. } | Error::Unsupported { problem, .. } => Self::invalid(problem),
            _ => {
                tracing::warn!("a request failed: {error}");
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the model failed; the server's log says why")
            }
        }
    }
}
