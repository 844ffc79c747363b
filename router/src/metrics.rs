//! The series behind `/metrics`. Each lane has its own, under the label `engine`.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::time::UNIX_EPOCH;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use pypto_proto::Residence;
use pypto_proto::residence::Weights;

use crate::scheduler::AdaptersInUse;

use crate::health::Board;
use crate::rank_metrics::RankMetrics;

const SECONDS: [f64; 18] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0,
    1000.0,
];

type Labels = Vec<(&'static str, String)>;
type Series<M> = Family<Labels, M>;

pub struct Metrics {
    registry: Registry,
    pub lanes: Vec<LaneMetrics>,
    pub request_memory: Gauge,
    adapters: Series<Gauge<f64, AtomicU64>>,
}

pub struct LaneMetrics {
    pub running: Gauge,
    pub waiting: Gauge,
    pub cache_usage: Gauge<f64, AtomicU64>,
    pub prompt_tokens: Counter,
    pub prefill_tokens: Counter,
    pub generation_tokens: Counter,
    pub prefix_queries: Counter,
    pub prefix_hits: Counter,
    pub host_queries: Counter,
    pub host_hits: Counter,
    pub preemptions: Counter,
    pub drafts: Counter,
    pub draft_tokens: Counter,
    pub accepted_tokens: Counter,
    pub time_to_first_token: Histogram,
    pub inter_token_latency: Histogram,
    pub time_per_output_token: Histogram,
    pub request_latency: Histogram,
    sleep_state: Series<Gauge>,
    finished: Series<Counter>,
    accepted_at: Series<Counter>,
    labels: Labels,
}

struct Names<'a> {
    registry: Registry,
    prefix: &'a str,
}

impl Names<'_> {
    fn add<M: Metric + Clone + Default>(&mut self, name: &str, help: &str) -> M {
        self.register(name, help, M::default())
    }

    fn seconds(&mut self, name: &str, help: &str) -> Series<Histogram> {
        self.register(
            &format!("{name}_seconds"),
            help,
            Series::new_with_constructor(|| Histogram::new(SECONDS)),
        )
    }

    fn register<M: Metric + Clone>(&mut self, name: &str, help: &str, metric: M) -> M {
        self.registry.register(format!("{}:{name}", self.prefix), help, metric.clone());
        metric
    }
}

impl Metrics {
    pub fn new(prefix: &str, model_name: &str, lanes: usize) -> Self {
        let model = (Cow::from("model_name"), Cow::from(model_name.to_owned()));
        let mut names = Names { registry: Registry::with_labels([model].into_iter()), prefix };
        let running: Series<_> = names.add("num_requests_running", "Requests that hold cache pages");
        let waiting: Series<_> = names.add("num_requests_waiting", "Requests in the queue");
        let cache_usage: Series<_> =
            names.add("kv_cache_usage_perc", "Share of the cache that requests hold, 0 to 1");
        let prompt_tokens: Series<_> = names.add("prompt_tokens", "Tokens in prompts that have been read");
        let prefill_tokens: Series<_> =
            names.add("prefill_tokens", "Prompt tokens computed, and tokens computed again");
        let generation_tokens: Series<_> = names.add("generation_tokens", "Tokens generated");
        let prefix_queries: Series<_> =
            names.add("prefix_cache_queries", "Prompt tokens looked up in the prefix cache");
        let prefix_hits: Series<_> =
            names.add("prefix_cache_hits", "Prompt tokens found in the device's prefix cache");
        let host_queries: Series<_> =
            names.add("external_prefix_cache_queries", "Prompt tokens looked up in the host tier");
        let host_hits: Series<_> =
            names.add("external_prefix_cache_hits", "Prompt tokens found in the host tier");
        let sleep_state: Series<_> = names.add("engine_sleep_state", "1 for the state that the engine is in");
        let preemptions: Series<_> =
            names.add("num_preemptions", "Times a request gave its place and pages to another");
        let drafts: Series<_> =
            names.add("spec_decode_num_drafts", "Runs of guessed tokens that were checked");
        let draft_tokens: Series<_> = names.add("spec_decode_num_draft_tokens", "Tokens in those runs");
        let accepted_tokens: Series<_> =
            names.add("spec_decode_num_accepted_tokens", "Guesses that were right");
        let accepted_at: Series<_> = names
            .add("spec_decode_num_accepted_tokens_per_pos", "Guesses that were right, by place in the run");
        let finished: Series<_> = names.add("request_success", "Requests that have ended");
        let first_token = names.seconds("time_to_first_token", "From joining the queue to the first token");
        let token_gap = names.seconds("inter_token_latency", "Between the tokens of a request");
        let mean_gap = names.seconds("request_time_per_output_token", "A request's mean gap between tokens");
        let latency = names.seconds("e2e_request_latency", "From joining the queue to the last token");
        let adapters =
            names.add("lora_requests_info", "The adapters that requests have, with the time as its value");
        let request_memory =
            names.add("request_memory_bytes", "What clients hold of the router's budget of memory");

        let lane = |index: usize| {
            let labels = vec![("engine", index.to_string())];
            let metrics = LaneMetrics {
                running: running.get_or_create_owned(&labels),
                waiting: waiting.get_or_create_owned(&labels),
                cache_usage: cache_usage.get_or_create_owned(&labels),
                prompt_tokens: prompt_tokens.get_or_create_owned(&labels),
                prefill_tokens: prefill_tokens.get_or_create_owned(&labels),
                generation_tokens: generation_tokens.get_or_create_owned(&labels),
                prefix_queries: prefix_queries.get_or_create_owned(&labels),
                prefix_hits: prefix_hits.get_or_create_owned(&labels),
                host_queries: host_queries.get_or_create_owned(&labels),
                host_hits: host_hits.get_or_create_owned(&labels),
                sleep_state: sleep_state.clone(),
                preemptions: preemptions.get_or_create_owned(&labels),
                drafts: drafts.get_or_create_owned(&labels),
                draft_tokens: draft_tokens.get_or_create_owned(&labels),
                accepted_tokens: accepted_tokens.get_or_create_owned(&labels),
                accepted_at: accepted_at.clone(),
                time_to_first_token: first_token.get_or_create_owned(&labels),
                inter_token_latency: token_gap.get_or_create_owned(&labels),
                time_per_output_token: mean_gap.get_or_create_owned(&labels),
                request_latency: latency.get_or_create_owned(&labels),
                finished: finished.clone(),
                labels,
            };
            ["stop", "length", "aborted", "error"]
                .into_iter()
                .for_each(|reason| _ = metrics.finished(reason));
            metrics.set_residence(Residence::default());
            metrics
        };
        Self { lanes: (0..lanes).map(lane).collect(), request_memory, registry: names.registry, adapters }
    }

    /// Gateways read the series with the latest time. There is one for all lanes, as they expect.
    pub fn set_adapters(&self, slots: u32, lanes: &[AdaptersInUse]) {
        let list = |names: fn(&AdaptersInUse) -> &[String]| {
            let names = Vec::from_iter(BTreeSet::from_iter(lanes.iter().flat_map(names).map(String::as_str)));
            names.join(",")
        };
        let labels = vec![
            ("running_lora_adapters", list(|lane| &lane.running)),
            ("waiting_lora_adapters", list(|lane| &lane.waiting)),
            ("max_lora", slots.to_string()),
        ];
        self.adapters.clear();
        self.adapters.get_or_create(&labels).set(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64());
    }

    pub fn with_ranks(mut self, prefix: &str, board: Board) -> Self {
        self.registry.register_collector(Box::new(RankMetrics { prefix: prefix.into(), board }));
        self
    }

    /// In the OpenMetrics text format.
    pub fn encode(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a string takes any text");
        text
    }
}

impl LaneMetrics {
    pub fn set_residence(&self, residence: Residence) {
        let states = [
            ("awake", residence == Residence::default()),
            ("weights_offloaded", residence.weights() == Weights::OnHost),
            ("discard_all", residence.weights() == Weights::Dropped),
        ];
        for (state, is_so) in states {
            let labels = [&self.labels[..], &[("sleep_state", state.into())]].concat();
            self.sleep_state.get_or_create(&labels).set(is_so.into());
        }
    }

    pub fn accepted_at(&self, place: usize) -> Counter {
        self.accepted_at.get_or_create_owned(&[&self.labels[..], &[("position", place.to_string())]].concat())
    }

    pub fn finished(&self, reason: &str) -> Counter {
        self.finished.get_or_create_owned(&[&self.labels[..], &[("finished_reason", reason.into())]].concat())
    }
}
