//! A sweep as an SVG chart: throughput and latencies side by side, each against the load.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::series::DashedLineSeries;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::metrics::{Distribution, RunMetrics};
use super::report::Report;
use super::table::number;
use crate::sanitize::one_line;

const PANEL_WIDTH: u32 = 350;
const HEIGHT: u32 = 370;
const HEADING_HEIGHT: u32 = 66;
const MAX_LOAD_LABELS: usize = 8;
const MAX_TITLE_CHARS: usize = 60;
/// The colours of a panel's series, which are distinct with any kind of colour vision. The second is also dashed.
const SERIES_COLOURS: [RGBColor; 2] = [RGBColor(0x0b, 0x62, 0xa4), RGBColor(0xd4, 0x62, 0x0b)];
const FAILURE_COLOUR: RGBColor = RGBColor(0xc0, 0x1c, 0x28);
const TEXT_COLOUR: RGBColor = RGBColor(0x33, 0x33, 0x33);
const GRID_COLOUR: RGBColor = RGBColor(0xe2, 0xe2, 0xe2);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

struct Panel {
    title: &'static str,
    series: Vec<Series>,
}

struct Series {
    /// The name in the legend. A panel's only series has none, and its points show their values instead.
    name: Option<&'static str>,
    /// A run's index and its value, for each run that has one. Runs are evenly spaced, since loads usually double.
    points: Vec<(f64, f64)>,
}

impl Report {
    pub fn svg(&self) -> Result<String> {
        let panels = self.panels();
        let mut svg = String::new();
        {
            let size = (PANEL_WIDTH * panels.len() as u32, HEIGHT);
            let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
            page.fill(&WHITE)?;
            let (heading, body) = page.split_vertically(HEADING_HEIGHT);
            self.draw_heading(&heading)?;
            for (panel, area) in panels.iter().zip(body.split_evenly((1, panels.len()))) {
                self.draw_panel(panel, &area)?;
            }
            page.present()?;
        }
        Ok(svg)
    }

    fn panels(&self) -> Vec<Panel> {
        let throughput = self.series(None, &|run| Some(run.output_tokens_per_s));
        let mut panels = vec![Panel { title: "Output tokens a second", series: vec![throughput] }];
        if self.stream {
            panels.push(self.latency_panel("Time to first token, ms", |run| run.ttft_ms));
            panels.push(self.latency_panel("Token interval, ms", |run| run.itl_ms));
        } else {
            panels.push(self.latency_panel("Request latency, ms", |run| run.latency_ms));
        }
        panels
    }

    fn latency_panel(&self, title: &'static str, times: fn(&RunMetrics) -> Option<Distribution>) -> Panel {
        let p50 = self.series(Some("p50"), &|run| Some(times(run)?.p50));
        let p99 = self.series(Some("p99"), &|run| Some(times(run)?.p99));
        Panel { title, series: vec![p50, p99] }
    }

    fn series(&self, name: Option<&'static str>, value: &dyn Fn(&RunMetrics) -> Option<f64>) -> Series {
        let points =
            self.runs.iter().enumerate().filter_map(|(index, run)| Some((index as f64, value(run)?)));
        Series { name, points: points.filter(|(_, value)| value.is_finite()).collect() }
    }

    fn draw_heading(&self, area: &Area) -> Result<()> {
        let title: String = one_line(&self.model).chars().take(MAX_TITLE_CHARS).collect();
        area.draw_text(&title, &text_style(21, FontStyle::Bold), (20, 16))?;
        area.draw_text(&self.workload(), &text_style(15, FontStyle::Normal), (20, 42))?;
        let failed = self.failed_requests();
        if failed > 0 {
            let note = format!("{failed} requests failed, at the loads marked in red");
            let style = text_style(15, FontStyle::Normal).color(&FAILURE_COLOUR);
            let right_edge = area.dim_in_pixel().0 as i32 - 16;
            area.draw_text(&note, &style.pos(Pos::new(HPos::Right, VPos::Top)), (right_edge, 42))?;
        }
        Ok(())
    }

    fn draw_panel(&self, panel: &Panel, area: &Area) -> Result<()> {
        let values = panel.series.iter().flat_map(|series| &series.points).map(|&(_, value)| value);
        let highest = values.fold(0.0, f64::max);
        // The space above the highest point is for its value or the legend.
        let top = if highest > 0.0 { highest * 1.25 } else { 1.0 };
        let label_stride = self.runs.len().div_ceil(MAX_LOAD_LABELS).max(1);
        let label_style = text_style(15, FontStyle::Normal);

        let mut chart = ChartBuilder::on(area)
            .caption(panel.title, text_style(16, FontStyle::Bold))
            .margin(14)
            .x_label_area_size(44)
            .y_label_area_size(52)
            .build_cartesian_2d(-0.5..self.runs.len() as f64 - 0.5, 0.0..top)?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID_COLOUR)
            .axis_style(TEXT_COLOUR)
            .label_style(label_style.clone())
            .x_desc(if self.is_rate_sweep() { "Requests a second" } else { "Concurrent requests" })
            .x_labels(0)
            .y_labels(6)
            .y_label_formatter(&|value| format!("{}", *value as f32))
            .draw()?;

        // The loads are drawn here and not by the mesh, which gives all labels one colour.
        for (index, run) in self.runs.iter().enumerate() {
            let colour = if run.failed > 0 { &FAILURE_COLOUR } else { &TEXT_COLOUR };
            let label = if index.is_multiple_of(label_stride) { self.load_label(run) } else { String::new() };
            let style = label_style.color(colour).pos(Pos::new(HPos::Center, VPos::Top));
            let (x, y) = chart.backend_coord(&(index as f64, 0.0));
            let (left, upper) = area.get_base_pixel();
            let (x, y) = (x - left, y - upper);
            area.draw(&PathElement::new(vec![(x, y), (x, y + 5)], colour))?;
            area.draw_text(&label, &style, (x, y + 10))?;
        }

        for (index, (series, colour)) in panel.series.iter().zip(SERIES_COLOURS).enumerate() {
            let points = series.points.iter().copied();
            let line = colour.stroke_width(2);
            if index == 0 {
                chart.draw_series(LineSeries::new(points.clone(), line))?;
            } else {
                chart.draw_series(DashedLineSeries::new(points.clone(), 5, 4, line))?;
            }
            let markers =
                chart.draw_series(points.clone().map(|point| Circle::new(point, 3, colour.filled())))?;
            if let Some(name) = series.name {
                markers.label(name).legend(move |(x, y)| PathElement::new(vec![(x, y), (x + 20, y)], line));
            } else {
                let style = label_style.pos(Pos::new(HPos::Center, VPos::Bottom));
                let values = points.step_by(label_stride);
                chart.draw_series(values.map(|point| {
                    EmptyElement::at(point) + Text::new(number(point.1), (0, -4), style.clone())
                }))?;
            }
        }
        if panel.series.len() > 1 {
            chart
                .configure_series_labels()
                .position(SeriesLabelPosition::UpperLeft)
                .label_font(label_style)
                .draw()?;
        }
        Ok(())
    }
}

fn text_style(size: u32, weight: FontStyle) -> TextStyle<'static> {
    ("sans-serif", size, weight).into_font().color(&TEXT_COLOUR)
}
