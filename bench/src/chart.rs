//! A sweep as SVG: throughput and latencies side by side, each against the load.

use crate::figures::{Report, Run, Spread};
use crate::one_line;
use crate::table::number;

const PANEL_WIDTH: f64 = 350.0;
const HEIGHT: f64 = 370.0;
/// The edges of the plot in its panel.
const LEFT: f64 = 66.0;
const RIGHT: f64 = 334.0;
const TOP: f64 = 112.0;
const BOTTOM: f64 = 308.0;
const MAX_LOAD_LABELS: usize = 8;
const MAX_TITLE_CHARS: usize = 60;
/// Distinct with any kind of colour vision. The second line is also dashed.
const COLOURS: [&str; 2] = ["#0b62a4", "#d4620b"];
const FAILURE: &str = "#c01c28";

struct Panel {
    title: &'static str,
    /// With a value for each run that has one.
    lines: Vec<(&'static str, Vec<Option<f64>>)>,
}

impl Report {
    pub fn svg(&self) -> String {
        let panels = self.panels();
        let width = PANEL_WIDTH * panels.len() as f64;
        let title: String = one_line(&self.model).chars().take(MAX_TITLE_CHARS).collect();
        let mut parts = vec![
            format!(
                r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{HEIGHT}" viewBox="0 0 {width} {HEIGHT}" font-family="sans-serif" font-size="12" fill="#333">"##
            ),
            r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
            text(20.0, 30.0, r#"font-size="17" font-weight="bold""#, &title),
            text(20.0, 50.0, r##"fill="#666""##, &self.workload()),
        ];
        let failed: usize = self.runs.iter().map(|run| run.failed).sum();
        if failed > 0 {
            let note = format!("{failed} requests failed, at the loads in red");
            parts.push(text(width - 16.0, 50.0, &format!(r#"text-anchor="end" fill="{FAILURE}""#), &note));
        }
        for (index, panel) in panels.iter().enumerate() {
            parts.push(format!(r#"<g transform="translate({})">"#, PANEL_WIDTH * index as f64));
            self.draw_load_axis(&mut parts);
            panel.draw(&mut parts);
            parts.push("</g>".into());
        }
        parts.join("\n") + "\n</svg>\n"
    }

    fn panels(&self) -> Vec<Panel> {
        let times = |title, spread: fn(&Run) -> Option<Spread>| {
            let line = |pick: fn(Spread) -> f64| self.runs.iter().map(|run| spread(run).map(pick)).collect();
            Panel { title, lines: vec![("p50", line(|times| times.p50)), ("p99", line(|times| times.p99))] }
        };
        let rates = self.runs.iter().map(|run| Some(run.output_tokens_per_s)).collect();
        let mut panels = vec![Panel { title: "Output tokens a second", lines: vec![("", rates)] }];
        if self.stream {
            panels.push(times("Time to first token, ms", |run| run.time_to_first_token_ms));
            panels.push(times("Token interval, ms", |run| run.token_interval_ms));
        } else {
            panels.push(times("Request latency, ms", |run| run.latency_ms));
        }
        panels
    }

    fn draw_load_axis(&self, parts: &mut Vec<String>) {
        let count = self.runs.len();
        for (index, run) in self.runs.iter().enumerate() {
            let colour = if run.failed > 0 { FAILURE } else { "#333" };
            let x = x_of(index, count);
            parts.push(format!(r#"<path d="M{x:.1} {BOTTOM}v5" stroke="{colour}"/>"#));
            if index.is_multiple_of(count.div_ceil(MAX_LOAD_LABELS)) {
                let style = format!(r#"text-anchor="middle" fill="{colour}""#);
                parts.push(text(x, BOTTOM + 19.0, &style, &self.load_of(run)));
            }
        }
        let name = if self.is_by_rate() { "Requests a second" } else { "Concurrent requests" };
        parts.push(text((LEFT + RIGHT) / 2.0, BOTTOM + 42.0, r##"text-anchor="middle" fill="#666""##, name));
    }
}

impl Panel {
    fn draw(&self, parts: &mut Vec<String>) {
        parts.push(text(LEFT, TOP - 22.0, r#"font-size="13" font-weight="bold""#, self.title));
        let highest = self.lines.iter().flat_map(|(_, values)| values).flatten().copied().fold(0.0, f64::max);
        let (step, steps) = scale(highest);
        let y_of = |value: f64| BOTTOM - (BOTTOM - TOP) * value / (step * f64::from(steps));
        let decimals = (-step.log10().floor()).max(0.0) as usize;
        for value in (0..=steps).map(|index| step * f64::from(index)) {
            let (y, colour) = (y_of(value), if value == 0.0 { "#333" } else { "#e2e2e2" });
            parts.push(format!(r#"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="{colour}"/>"#));
            parts.push(text(LEFT - 7.0, y + 4.0, r#"text-anchor="end""#, &format!("{value:.decimals$}")));
        }

        for (index, ((name, values), colour)) in self.lines.iter().zip(COLOURS).enumerate() {
            let dashes = if index > 0 { "5 4" } else { "none" };
            let points = values
                .iter()
                .enumerate()
                .filter_map(|(run, value)| Some((x_of(run, values.len()), (*value)?)));
            let path: Vec<_> =
                points.clone().map(|(x, value)| format!("{x:.1},{:.1}", y_of(value))).collect();
            parts.push(format!(
                r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>"#,
                path.join(" ")
            ));
            parts.extend(points.map(|(x, value)| {
                let (y, hint) = (y_of(value), number(value));
                format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3.5" fill="{colour}"><title>{hint}</title></circle>"#)
            }));
            if !name.is_empty() {
                let style = format!(r#"text-anchor="end" font-weight="bold" fill="{colour}""#);
                parts.push(text(RIGHT - 34.0 + 34.0 * index as f64, TOP - 22.0, &style, name));
            }
        }
    }
}

/// Runs are evenly spaced, since loads usually double.
fn x_of(run: usize, runs: usize) -> f64 {
    LEFT + (RIGHT - LEFT) * (run as f64 + 0.5) / runs as f64
}

/// A round step, and how many of them, up to five, reach `highest`.
fn scale(highest: f64) -> (f64, u32) {
    let highest = if highest > 0.0 { highest } else { 1.0 };
    let power = 10_f64.powf((highest / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0].map(|digit| digit * power).into_iter().find(|step| 5.0 * step >= highest);
    let step = step.unwrap_or(10.0 * power);
    (step, (highest / step).ceil() as u32)
}

fn text(x: f64, y: f64, attributes: &str, content: &str) -> String {
    let content = content.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!(r#"<text x="{x:.1}" y="{y:.1}" {attributes}>{content}</text>"#)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scale_is_round_and_covers_its_values() {
        assert_eq!(
            [0.0, 5.0, 5.1, 99.0, 61_000.0].map(scale),
            [(0.2, 5), (1.0, 5), (2.0, 3), (20.0, 5), (20_000.0, 4)]
        );
    }
}
