//! The series about ranks, which are read from the server's health at each scrape.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use super::health::{HealthWatch, RankState};

#[derive(Debug)]
pub struct RankMetrics {
    pub prefix: String,
    pub health: HealthWatch,
}

impl Collector for RankMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let ranks = self.health.borrow().ranks.clone();
        let name = format!("{}:rank_serving", self.prefix);
        let mut series =
            encoder.encode_descriptor(&name, "1 while a rank serves.", None, MetricType::Gauge)?;
        for rank in &ranks {
            ConstGauge::new(i64::from(rank.state == RankState::Serving))
                .encode(series.encode_family(&[("rank", rank.rank)])?)?;
        }
        let name = format!("{}:rank_restarts", self.prefix);
        let mut series =
            encoder.encode_descriptor(&name, "Times a rank was started again.", None, MetricType::Counter)?;
        for rank in &ranks {
            ConstCounter::new(u64::from(rank.restarts))
                .encode(series.encode_family(&[("rank", rank.rank)])?)?;
        }
        Ok(())
    }
}
