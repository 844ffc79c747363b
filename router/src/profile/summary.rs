//! The table of times that ends an offline run.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::span::TraceEvent;

/// The argument of a kernel's span that has its time on the device.
pub const DEVICE_TIME: &str = "device_wall_us";

/// The spans' times by their names, over all processes.
#[derive(Default)]
pub struct Summary(BTreeMap<&'static str, Times>);

#[derive(Default)]
struct Times {
    count: i64,
    total_us: i64,
    longest_us: i64,
    device_us: Option<i64>,
}

impl Summary {
    pub(super) fn add(&mut self, event: &TraceEvent) {
        let times = self.0.entry(event.kind.name).or_default();
        let us = event.ended_us - event.began_us;
        times.count += 1;
        times.total_us += us;
        times.longest_us = times.longest_us.max(us);
        if let Some(us) = event.args.get(DEVICE_TIME).and_then(|us| us.as_i64()) {
            *times.device_us.get_or_insert(0) += us;
        }
    }

    /// Logs the table, with the largest total first.
    pub fn log(&self) {
        let row = |name: &str, cells: [&str; 5]| {
            tracing::info!("{name:<30}{}", cells.map(|cell| format!("{cell:>11}")).concat().trim_end());
        };
        row("Span", ["count", "total ms", "mean ms", "max ms", "device ms"]);
        let mut spans: Vec<_> = self.0.iter().collect();
        spans.sort_by_key(|(_, times)| Reverse(times.total_us));
        for (name, &Times { count, total_us, longest_us, device_us }) in spans {
            let ms = |us: i64| format!("{:.3}", us as f64 / 1e3);
            let device = device_us.map(ms).unwrap_or_default();
            row(name, [&count.to_string(), &ms(total_us), &ms(total_us / count), &ms(longest_us), &device]);
        }
    }
}
