//! Who may call: the key, and on loopback the names that a request comes by.
//!
//! Any web page can make its visitor's browser send requests to loopback, and by rebinding its name it can read the
//! answers too. The browser then gives the page away in `Origin` or in `Host`.

use std::{
    net::IpAddr,
    sync::{Arc, Once},
};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use subtle::ConstantTimeEq;

use super::{
    Args, Server,
    error::{ApiError, Result, Shape},
};

pub struct Guard {
    keys: Vec<String>,
    is_loopback: bool,
    hosts: Vec<String>,
    origins: Vec<String>,
    said_how_to_allow: Once,
}

impl Guard {
    pub fn new(args: &Args, is_loopback: bool) -> Self {
        Self {
            keys: args.api_key.clone(),
            is_loopback,
            hosts: args.allow_host.iter().chain([&args.host]).map(|name| without_port(name)).collect(),
            origins: args.allow_origin.iter().map(|origin| origin.trim_end_matches('/').to_owned()).collect(),
            said_how_to_allow: Once::new(),
        }
    }

    pub fn has_keys(&self) -> bool {
        !self.keys.is_empty()
    }

    fn allows_host(&self, host: &HeaderValue) -> bool {
        let name = without_port(host.to_str().unwrap_or_default());
        is_local(&name) || is_listed(&self.hosts, &name)
    }

    fn allows_origin(&self, origin: &HeaderValue) -> bool {
        let origin = origin.to_str().unwrap_or_default();
        origin.parse::<Uri>().is_ok_and(|uri| uri.host().is_some_and(is_local)) || is_listed(&self.origins, origin)
    }

    fn check_names(&self, headers: &HeaderMap) -> Result<()> {
        let foreign = match (headers.get(header::HOST), headers.get(header::ORIGIN)) {
            _ if !self.is_loopback => return Ok(()),
            (Some(host), _) if !self.allows_host(host) => "Host",
            (_, Some(origin)) if !self.allows_origin(origin) => "Origin",
            _ => return Ok(()),
        };
        self.said_how_to_allow.call_once(|| {
            tracing::warn!("a request with a foreign {foreign} was refused; see --allow-host and --allow-origin");
        });
        Err(ApiError::new(StatusCode::FORBIDDEN, format!("this server does not accept the request's {foreign}")))
    }

    fn check_key(&self, headers: &HeaderMap) -> Result<()> {
        let text = |name: &str| headers.get(name)?.to_str().ok();
        let credentials = text("authorization").and_then(|value| value.split_once(' '));
        let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
        let is_known = |given: &str| self.keys.iter().any(|key| bool::from(key.as_bytes().ct_eq(given.as_bytes())));
        if self.has_keys() && !bearer.into_iter().chain(text("x-api-key")).any(is_known) {
            let problem = "the API key is missing or wrong; send it as a bearer token, or in x-api-key";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, problem));
        }
        Ok(())
    }
}

fn without_port(host: &str) -> String {
    host.parse::<Authority>().map_or_else(|_| host.to_owned(), |authority| authority.host().to_owned())
}

fn is_local(name: &str) -> bool {
    let address = name.trim_matches(['[', ']']).parse::<IpAddr>();
    name.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
}

fn is_listed(list: &[String], name: &str) -> bool {
    list.iter().any(|entry| entry == "*" || entry.eq_ignore_ascii_case(name))
}

/// Stands before every route. It also tells a browser which pages may read the answer.
pub async fn check(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let guard = &server.guard;
    let headers = request.headers();
    let path = request.uri().path();
    let origin = headers.get(header::ORIGIN).filter(|origin| guard.allows_origin(origin)).cloned();
    let wanted_headers = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    // A browser asks before it calls, and sends no key with the question.
    let is_preflight = request.method() == Method::OPTIONS;
    let needs_key = !is_preflight && path != "/health";
    let verdict = guard.check_names(headers).and_then(|()| if needs_key { guard.check_key(headers) } else { Ok(()) });

    let mut response = match verdict {
        Err(error) => error.response(Shape::of_path(path)),
        Ok(()) if is_preflight => StatusCode::NO_CONTENT.into_response(),
        Ok(()) => next.run(request).await,
    };
    if let Some(origin) = origin {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
        headers.extend(wanted_headers.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
    }
    server.metrics.count_response(response.status());
    response
}
