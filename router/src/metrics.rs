//! The series behind `/metrics`.

use std::borrow::Cow;
use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};

const SECONDS: [f64; 18] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0,
    1000.0,
];

pub struct Metrics {
    registry: Registry,
    pub running: Gauge,
    pub waiting: Gauge,
    pub cache_usage: Gauge<f64, AtomicU64>,
    pub prompt_tokens: Counter,
    pub prefill_tokens: Counter,
    pub generation_tokens: Counter,
    pub prefix_queries: Counter,
    pub prefix_hits: Counter,
    pub preemptions: Counter,
    finished: Family<[(&'static str, &'static str); 1], Counter>,
    pub time_to_first_token: Histogram,
    pub inter_token_latency: Histogram,
    pub time_per_output_token: Histogram,
    pub request_latency: Histogram,
}

struct Names<'a> {
    registry: Registry,
    prefix: &'a str,
}

impl Names<'_> {
    fn add<M: Metric + Clone + Default>(&mut self, name: &str, help: &str) -> M {
        self.register(name, help, M::default())
    }

    fn seconds(&mut self, name: &str, help: &str) -> Histogram {
        self.register(&format!("{name}_seconds"), help, Histogram::new(SECONDS))
    }

    fn register<M: Metric + Clone>(&mut self, name: &str, help: &str, metric: M) -> M {
        self.registry.register(format!("{}:{name}", self.prefix), help, metric.clone());
        metric
    }
}

impl Metrics {
    pub fn new(prefix: &str, model_name: &str) -> Self {
        let labels = [("model_name", model_name), ("engine", "0")];
        let labels = labels.into_iter().map(|(name, value)| (Cow::from(name), Cow::from(value.to_owned())));
        let mut names = Names { registry: Registry::with_labels(labels), prefix };
        let metrics = Self {
            running: names.add("num_requests_running", "Requests that hold cache pages"),
            waiting: names.add("num_requests_waiting", "Requests in the queue"),
            cache_usage: names
                .add("kv_cache_usage_perc", "Share of the cache that running requests hold, 0 to 1"),
            prompt_tokens: names.add("prompt_tokens", "Tokens in prompts that have been read"),
            prefill_tokens: names.add("prefill_tokens", "Prompt tokens computed, and tokens computed again"),
            generation_tokens: names.add("generation_tokens", "Tokens generated"),
            prefix_queries: names.add("prefix_cache_queries", "Prompt tokens looked up in the prefix cache"),
            prefix_hits: names.add("prefix_cache_hits", "Prompt tokens found in the prefix cache"),
            preemptions: names.add("num_preemptions", "Times a request gave up its pages to an older one"),
            finished: names.add("request_success", "Requests that have ended"),
            time_to_first_token: names
                .seconds("time_to_first_token", "From joining the queue to the first token"),
            inter_token_latency: names.seconds("inter_token_latency", "Between the tokens of a request"),
            time_per_output_token: names
                .seconds("request_time_per_output_token", "A request's mean token gap"),
            request_latency: names.seconds("e2e_request_latency", "From joining the queue to the last token"),
            registry: names.registry,
        };
        for reason in ["stop", "length", "aborted", "error"] {
            metrics.finished(reason);
        }
        metrics
    }

    pub fn finished(&self, reason: &'static str) -> Counter {
        self.finished.get_or_create_owned(&[("finished_reason", reason)])
    }

    /// In the OpenMetrics text format.
    pub fn encode(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a string takes any text");
        text
    }
}
