//! The Prometheus series behind `/metrics`. Each DP rank has its own, under the label `engine`.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::time::{SystemTime, UNIX_EPOCH};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram as TokenHistogram;
use prometheus_client::registry::{Metric, Registry};
use pypto_proto::sleep_state::Weights;
use pypto_proto::{Description, SleepState};

use super::gateway_metrics::{GATEWAY_PREFIX, GatewayMetrics, cache_config_labels};
use super::health::HealthWatch;
use super::histogram::Histogram;
use super::rank_metrics::RankMetrics;
use super::records::EndedRequest;
use crate::scheduler::AdaptersInUse;

pub(super) type MetricLabels = Vec<(&'static str, String)>;
type Series<M> = Family<MetricLabels, M>;

pub struct Metrics {
    registry: Registry,
    pub(super) model_name: String,
    /// A random number that tells this run of the server from others.
    pub(super) server_id: u128,
    pub(super) started: SystemTime,
    pub dp_ranks: Vec<DpRankMetrics>,
    pub request_memory: Gauge,
    pub(super) dropped_traces: Counter,
    http_requests: Series<Counter>,
    adapters: Series<Gauge<f64, AtomicU64>>,
    cache_config: Series<Gauge>,
}

/// The series of one DP rank.
pub struct DpRankMetrics {
    pub running: Gauge,
    pub waiting: Gauge,
    pub steps_in_flight: Gauge,
    pub cache_usage: Gauge<f64, AtomicU64>,
    pub prompt_tokens: Counter,
    pub prefill_tokens: Counter,
    pub generation_tokens: Counter,
    pub prefix_queries: Counter,
    pub prefix_hits: Counter,
    /// The prompt tokens that were looked up in the host tier of the KV cache.
    pub host_queries: Counter,
    pub host_hits: Counter,
    pub preemptions: Counter,
    pub drafts: Counter,
    pub draft_tokens: Counter,
    pub accepted_tokens: Counter,
    /// The time to first token (TTFT).
    pub time_to_first_token: Histogram,
    /// The inter-token latency (ITL).
    pub inter_token_latency: Histogram,
    /// The mean time per output token (TPOT) of each request.
    pub time_per_output_token: Histogram,
    pub request_latency: Histogram,
    queue_time: Histogram,
    prefill_time: Histogram,
    decode_time: Histogram,
    inference_time: Histogram,
    prompt_lengths: TokenHistogram,
    generation_lengths: TokenHistogram,
    sleep_state: Series<Gauge>,
    finished: Series<Counter>,
    accepted_at: Series<Counter>,
    labels: MetricLabels,
}

/// Registers series under the operator's prefix.
struct Registrar<'a> {
    registry: Registry,
    prefix: &'a str,
}

impl Registrar<'_> {
    fn add<M: Metric + Clone + Default>(&mut self, name: &str, help: &str) -> M {
        let metric = M::default();
        self.registry.register(format!("{}:{name}", self.prefix), help, metric.clone());
        metric
    }

    fn histogram(&mut self, name: &str, help: &str) -> Series<Histogram> {
        self.add(&format!("{name}_seconds"), help)
    }

    /// Adds a histogram with vLLM's bounds for tokens: 1, 2, 5, 10 and so on.
    fn token_histogram(&mut self, name: &str, help: &str) -> Series<TokenHistogram> {
        let new: fn() -> TokenHistogram = || {
            TokenHistogram::new(
                (0..6).flat_map(|power| [1, 2, 5].map(|digit| f64::from(digit * 10u32.pow(power)))),
            )
        };
        let series = Family::new_with_constructor(new);
        self.registry.register(format!("{}:{name}", self.prefix), help, series.clone());
        series
    }

    /// Adds a metric that gateways look for under vLLM's name, whatever the prefix is.
    fn add_for_gateways<M: Metric + Clone + Default>(&mut self, name: &str, help: &str) -> M {
        let metric: M = self.add(name, help);
        if self.prefix != GATEWAY_PREFIX {
            self.registry.register(format!("{GATEWAY_PREFIX}:{name}"), help, metric.clone());
        }
        metric
    }
}

impl Metrics {
    pub fn new(prefix: &str, model_name: &str, dp_ranks: usize) -> Self {
        let model = (Cow::from("model_name"), Cow::from(model_name.to_owned()));
        let mut registrar = Registrar { registry: Registry::with_labels([model].into_iter()), prefix };
        // Under vLLM's prefix these three names belong to the whole server, which may be more than one DP rank.
        let per_rank = if prefix == GATEWAY_PREFIX && dp_ranks > 1 { "engine_" } else { "" };
        let running: Series<_> =
            registrar.add(&format!("{per_rank}num_requests_running"), "Requests that hold cache pages");
        let waiting: Series<_> =
            registrar.add(&format!("{per_rank}num_requests_waiting"), "Requests in the queue");
        let cache_usage: Series<_> = registrar
            .add(&format!("{per_rank}kv_cache_usage_perc"), "Share of the cache that requests hold, 0 to 1");
        let steps_in_flight: Series<_> =
            registrar.add("num_steps_in_flight", "Steps that the workers have not answered yet");
        let prompt_tokens: Series<_> =
            registrar.add("prompt_tokens", "Tokens in prompts that have been read");
        let prefill_tokens: Series<_> =
            registrar.add("prefill_tokens", "Prompt tokens computed, and tokens computed again");
        let generation_tokens: Series<_> = registrar.add("generation_tokens", "Tokens generated");
        let prefix_queries: Series<_> =
            registrar.add("prefix_cache_queries", "Prompt tokens looked up in the prefix cache");
        let prefix_hits: Series<_> =
            registrar.add("prefix_cache_hits", "Prompt tokens found in the device's prefix cache");
        let host_queries: Series<_> =
            registrar.add("external_prefix_cache_queries", "Prompt tokens looked up in the host tier");
        let host_hits: Series<_> =
            registrar.add("external_prefix_cache_hits", "Prompt tokens found in the host tier");
        let sleep_state: Series<_> =
            registrar.add("engine_sleep_state", "1 for the state that the engine is in");
        let preemptions: Series<_> =
            registrar.add("num_preemptions", "Times a request gave its place and pages to another");
        let drafts: Series<_> =
            registrar.add("spec_decode_num_drafts", "Runs of draft tokens that were verified");
        let draft_tokens: Series<_> = registrar.add("spec_decode_num_draft_tokens", "Tokens in those runs");
        let accepted_tokens: Series<_> =
            registrar.add("spec_decode_num_accepted_tokens", "Draft tokens that were accepted");
        let accepted_at: Series<_> = registrar.add(
            "spec_decode_num_accepted_tokens_per_pos",
            "Draft tokens that were accepted, by place in the run",
        );
        let finished: Series<_> = registrar.add("request_success", "Requests that have ended");
        let ttft = registrar.histogram("time_to_first_token", "From joining the queue to the first token");
        let inter_token_latency =
            registrar.histogram("inter_token_latency", "Between the steps that give a request tokens");
        let tpot =
            registrar.histogram("request_time_per_output_token", "A request's mean gap between tokens");
        let latency = registrar.histogram("e2e_request_latency", "From joining the queue to the last token");
        let queue_time =
            registrar.histogram("request_queue_time", "From joining the queue to the first admission");
        let prefill_time =
            registrar.histogram("request_prefill_time", "From the first admission to the first token");
        let decode_time = registrar.histogram("request_decode_time", "From the first token to the last");
        let inference_time =
            registrar.histogram("request_inference_time", "From the first admission to the last token");
        let prompt_lengths =
            registrar.token_histogram("request_prompt_tokens", "Tokens in a request's prompt");
        let generation_lengths =
            registrar.token_histogram("request_generation_tokens", "Tokens that a request generated");
        let adapters = registrar.add_for_gateways(
            "lora_requests_info",
            "The adapters that requests have, with the time as its value",
        );
        let cache_config =
            registrar.add_for_gateways("cache_config_info", "The size of the KV cache, in its labels");
        let http_requests = registrar.add("http_requests", "Calls that have ended, by route and status");
        let dropped_traces = registrar.add("dropped_traces", "Traces that the OTLP collector did not get");
        let request_memory =
            registrar.add("request_memory_bytes", "What clients hold of the router's budget of memory");

        let dp_rank = |index: usize| {
            let labels = vec![("engine", index.to_string())];
            let metrics = DpRankMetrics {
                running: running.get_or_create_owned(&labels),
                waiting: waiting.get_or_create_owned(&labels),
                steps_in_flight: steps_in_flight.get_or_create_owned(&labels),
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
                time_to_first_token: ttft.get_or_create_owned(&labels),
                inter_token_latency: inter_token_latency.get_or_create_owned(&labels),
                time_per_output_token: tpot.get_or_create_owned(&labels),
                request_latency: latency.get_or_create_owned(&labels),
                queue_time: queue_time.get_or_create_owned(&labels),
                prefill_time: prefill_time.get_or_create_owned(&labels),
                decode_time: decode_time.get_or_create_owned(&labels),
                inference_time: inference_time.get_or_create_owned(&labels),
                prompt_lengths: prompt_lengths.get_or_create_owned(&labels),
                generation_lengths: generation_lengths.get_or_create_owned(&labels),
                finished: finished.clone(),
                labels,
            };
            for reason in ["stop", "length", "aborted", "error"] {
                metrics.finished(reason);
            }
            metrics.set_sleep_state(SleepState::default());
            metrics
        };
        let dp_ranks: Vec<_> = (0..dp_ranks).map(dp_rank).collect();
        if prefix != GATEWAY_PREFIX || dp_ranks.len() > 1 {
            registrar.registry.register_collector(Box::new(GatewayMetrics::new(&dp_ranks)));
        }
        Self {
            model_name: model_name.into(),
            server_id: rand::random(),
            started: SystemTime::now(),
            dp_ranks,
            request_memory,
            dropped_traces,
            http_requests,
            registry: registrar.registry,
            adapters,
            cache_config,
        }
    }

    pub fn http_requests(&self, route: &str, status: u16) -> Counter {
        self.http_requests.get_or_create_owned(&vec![("route", route.into()), ("status", status.to_string())])
    }

    pub fn set_cache_config(&self, replicas: &[&Description], block_tokens: usize, prefix_caching: bool) {
        self.cache_config.get_or_create(&cache_config_labels(replicas, block_tokens, prefix_caching)).set(1);
    }

    /// Reports the LoRA adapters in use. Gateways read the series with the latest time, and expect one for all DP
    /// ranks.
    pub fn set_adapters(&self, slots: u32, dp_ranks: &[AdaptersInUse]) {
        let list = |select: fn(&AdaptersInUse) -> &[String]| {
            let names: BTreeSet<_> = dp_ranks.iter().flat_map(select).map(String::as_str).collect();
            Vec::from_iter(names).join(",")
        };
        let labels = vec![
            ("running_lora_adapters", list(|dp_rank| &dp_rank.running)),
            ("waiting_lora_adapters", list(|dp_rank| &dp_rank.waiting)),
            ("max_lora", slots.to_string()),
        ];
        self.adapters.clear();
        self.adapters.get_or_create(&labels).set(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64());
    }

    /// Adds the series about each rank's state and restarts.
    pub fn with_ranks(mut self, prefix: &str, health: HealthWatch) -> Self {
        self.registry.register_collector(Box::new(RankMetrics { prefix: prefix.into(), health }));
        self
    }

    /// Returns all series in the OpenMetrics text format.
    pub fn encode(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a string takes any text");
        text
    }
}

impl DpRankMetrics {
    pub fn observe_end(&self, request: &EndedRequest) {
        self.finished(request.finish_reason).inc();
        self.prompt_lengths.observe(request.prompt_tokens as f64);
        self.generation_lengths.observe(request.completion_tokens as f64);
        let [queue, prefill, decode] = request.timeline.phases_until(request.ended);
        // A client that gives up in the queue has the longest wait of all, so it must count.
        self.queue_time.observe(queue.as_secs_f64());
        if request.timeline.first_token().is_some() {
            self.prefill_time.observe(prefill.as_secs_f64());
            self.decode_time.observe(decode.as_secs_f64());
            self.inference_time.observe((prefill + decode).as_secs_f64());
        }
    }

    pub fn set_sleep_state(&self, sleep: SleepState) {
        let states = [
            ("awake", sleep == SleepState::default()),
            ("weights_offloaded", sleep.weights() == Weights::OnHost),
            ("discard_all", sleep.weights() == Weights::Dropped),
        ];
        for (state, is_current) in states {
            let labels = [&self.labels[..], &[("sleep_state", state.into())]].concat();
            self.sleep_state.get_or_create(&labels).set(is_current.into());
        }
    }

    /// Returns the counter of the draft tokens that were accepted at `position` in their draft.
    pub fn accepted_at(&self, position: usize) -> Counter {
        self.accepted_at.get_or_create_owned(&self.position_labels(position))
    }

    /// Returns the values of those counters, as far as they exist.
    pub fn accepted_by_position(&self) -> Vec<u64> {
        (0..)
            .map_while(|position| Some(self.accepted_at.get(&self.position_labels(position))?.get()))
            .collect()
    }

    fn position_labels(&self, position: usize) -> MetricLabels {
        [&self.labels[..], &[("position", position.to_string())]].concat()
    }

    /// Returns the counter of the requests that ended for `reason`.
    pub fn finished(&self, reason: &str) -> Counter {
        self.finished.get_or_create_owned(&[&self.labels[..], &[("finished_reason", reason.into())]].concat())
    }
}
