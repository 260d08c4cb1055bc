//! What `/metrics` reports.

use std::time::Duration;

use axum::http::StatusCode;
use prometheus_client::{
    encoding::text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};
use vkinfer::EngineStats;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Reading = fn(&EngineStats) -> usize;

const GAUGES: [(&str, &str, Reading); 6] = [
    ("requests_running", "Requests that are being computed", |stats| stats.running),
    ("requests_waiting", "Requests that wait for a slot or for pages", |stats| stats.waiting),
    ("kv_cache_tokens", "Positions in the KV cache", |stats| stats.pool_tokens),
    ("kv_cache_used_tokens", "Positions that running requests hold", |stats| stats.used_tokens),
    ("kv_cache_idle_tokens", "Positions that are kept from finished requests", |stats| stats.cached_tokens),
    ("host_cache_bytes", "Pages and snapshots in RAM", |stats| stats.host_cache_bytes),
];

pub struct Metrics {
    registry: Registry,
    gauges: [Gauge; GAUGES.len()],
    responses: Family<[(&'static str, u16); 1], Counter>,
    pub prompt_tokens: Counter,
    pub reused_tokens: Counter,
    pub generated_tokens: Counter,
    pub reply_passes: Counter,
    pub drafted_tokens: Counter,
    pub accepted_tokens: Counter,
    pub cancelled_requests: Counter,
    pub reloads: Counter,
    pub first_token: Latency,
    pub between_tokens: Latency,
    pub request: Latency,
}

pub struct Latency(Histogram);

impl Latency {
    pub fn observe(&self, time: Duration) {
        self.0.observe(time.as_secs_f64());
    }
}

fn registered<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

/// From 2 ms to 17 minutes.
fn latency(registry: &mut Registry, name: &str, help: &str) -> Latency {
    let histogram = Histogram::new(exponential_buckets(0.002, 2.0, 20));
    registry.register(name, help, histogram.clone());
    Latency(histogram)
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("vkinfer");
        let all = &mut registry;
        Self {
            gauges: GAUGES.map(|(name, help, _)| registered(all, name, help)),
            responses: registered(all, "http_responses", "Responses, by status"),
            prompt_tokens: registered(all, "prompt_tokens", "Tokens of the prompts of finished requests"),
            reused_tokens: registered(all, "reused_tokens", "Those of them that were found in the cache"),
            generated_tokens: registered(all, "generated_tokens", "Tokens that were drawn"),
            reply_passes: registered(all, "reply_passes", "Passes that gave finished requests their tokens"),
            drafted_tokens: registered(all, "drafted_tokens", "Tokens that were drafted for those requests"),
            accepted_tokens: registered(all, "accepted_tokens", "Those of them that were right"),
            cancelled_requests: registered(all, "cancelled_requests", "Requests whose client left before the end"),
            reloads: registered(all, "reloads", "Times that a device failed and the model was loaded again"),
            first_token: latency(all, "time_to_first_token_seconds", "From joining the queue to the first token"),
            between_tokens: latency(all, "time_between_tokens_seconds", "From one token of a reply to the next"),
            request: latency(all, "request_duration_seconds", "From joining the queue to the end"),
            registry,
        }
    }

    /// `None` while there is no engine.
    pub fn set_stats(&self, stats: Option<EngineStats>) {
        for (gauge, (_, _, read)) in self.gauges.iter().zip(GAUGES) {
            gauge.set(stats.as_ref().map_or(0, read) as i64);
        }
    }

    pub fn count_response(&self, status: StatusCode) {
        self.responses.get_or_create(&[("status", status.as_u16())]).inc();
    }

    pub fn text(&self) -> String {
        let mut report = String::new();
        // Writing to a string cannot fail.
        let _ = text::encode(&mut report, &self.registry);
        report
    }
}
