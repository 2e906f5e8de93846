//! `top` on a terminal.

use std::collections::{HashMap, VecDeque};

use anyhow::Result;
use limiter_policy::Tier;
use limiter_policy::text::{format_count, format_duration, printable};
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use ratatui::layout::Constraint::{Fill, Length, Max};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Text};
use ratatui::widgets::{Cell, Row, Table, TableState};

use super::breakdown::Breakdown;
use super::chart::{COLOURS, HISTORY, TREND, draw_chart, pane, trend};
use super::ranking::{Ranking, Source};
use super::text::{RATE_HEADINGS, rate, short};
use super::{Frame, Rates, RuleRates, Watcher};

/// From this height the chart, the breakdown, sources and subnets all fit.
const TALL: u16 = 40;
const WIDE: u16 = 110;
/// Fits any IPv6 /64, and cuts a long name.
const WIDEST_SOURCE: usize = 24;

#[derive(Default)]
struct Screen {
    /// Each rule's rates, newest first.
    history: HashMap<(Tier, String), VecDeque<Rates>>,
    rules: TableState,
    /// Until a key chooses a rule, the chart follows the busiest.
    has_chosen: bool,
    shows_subnets: bool,
    /// In place of the breakdown, where only one fits.
    shows_chart: bool,
}

pub fn run(mut watcher: Watcher<'_>, frames: usize) -> Result<()> {
    ratatui::run(|terminal| {
        let (mut screen, mut latest, mut drawn) = (Screen::default(), None, 0);
        let reach = format_duration(watcher.interval * HISTORY as u32);
        loop {
            if let Some(frame) = watcher.poll()? {
                if drawn == frames {
                    return Ok(());
                }
                screen.remember(&frame);
                (latest, drawn) = (Some(frame), drawn + 1);
            }
            terminal.draw(|canvas| match &latest {
                Some(frame) => screen.draw(canvas, frame, &reach),
                None => canvas.render_widget("Counting…", canvas.area()),
            })?;
            if !event::poll(watcher.timeout())? {
                continue;
            }
            let Some(key) = event::read()?.as_key_press_event() else {
                continue;
            };
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Char('s') => screen.shows_subnets ^= true,
                KeyCode::Char('c') => screen.shows_chart ^= true,
                KeyCode::Down | KeyCode::Char('j') => screen.choose(TableState::select_next),
                KeyCode::Up | KeyCode::Char('k') => screen.choose(TableState::select_previous),
                _ => {}
            }
        }
    })
}

impl Screen {
    fn remember(&mut self, frame: &Frame) {
        let mut earlier = std::mem::take(&mut self.history);
        for rule in &frame.rules {
            let key = (rule.tier, rule.name.clone());
            let mut rates = earlier.remove(&key).unwrap_or_default();
            rates.push_front(rule.rates);
            rates.truncate(HISTORY);
            self.history.insert(key, rates);
        }
        if !self.has_chosen {
            let rules = frame.rules.iter().enumerate();
            let busiest = rules.max_by(|a, b| a.1.rates.all().total_cmp(&b.1.rates.all()));
            self.rules.select(busiest.map(|it| it.0));
        }
    }

    fn choose(&mut self, step: fn(&mut TableState)) {
        step(&mut self.rules);
        (self.has_chosen, self.shows_chart) = (true, true);
    }

    fn history_of(&self, rule: &RuleRates) -> &VecDeque<Rates> {
        &self.history[&(rule.tier, rule.name.clone())]
    }

    fn draw(&mut self, canvas: &mut ratatui::Frame<'_>, frame: &Frame, reach: &str) {
        let height = canvas.area().height;
        let mut heading = vec![Line::from_iter([
            "limiter  ".bold(),
            frame.heading().into(),
        ])];
        heading.extend(
            frame
                .notices()
                .into_iter()
                .map(|it| Line::from(it).yellow()),
        );
        let alarms = frame.alarms(usize::from(height / 12)).into_iter();
        heading.extend(alarms.map(|it| Line::from(it).red().bold()));
        let rule_rows = frame.rules.len().min(usize::from(height / 5)) as u16;
        let has_packets = !frame.interfaces.is_empty();
        let shows_chart = height >= TALL || self.shows_chart || !has_packets;
        let shows_breakdown = has_packets && (height >= TALL || !shows_chart);
        let has_customers = frame.customers.sampled > 0;
        let share = |is_shown, share| if is_shown { Fill(share) } else { Length(0) };
        let [top, rules, chart, breakdown, sources, keys] =
            canvas.area().layout(&Layout::vertical([
                Length(heading.len() as u16 + 1),
                Length(rule_rows + 1),
                share(shows_chart, 3),
                share(shows_breakdown, 4),
                Fill(if height >= TALL { 4 } else { 2 } + 2 * u16::from(has_customers)),
                Length(1),
            ]));
        canvas.render_widget(Text::from(heading), top);
        canvas.render_stateful_widget(self.rule_table(frame), rules, &mut self.rules);
        if let Some(rule) = self.rules.selected().and_then(|it| frame.rules.get(it)) {
            draw_chart(canvas, chart, &rule.name, self.history_of(rule), reach);
        }
        draw_breakdown(canvas, breakdown, &frame.traffic);

        let rankings = [("sources", &frame.sources), ("subnets", &frame.subnets)];
        let (shown, help) = match height {
            TALL.. => (&rankings[..], "q quit   ↑↓ chart another rule"),
            _ => (
                &rankings[usize::from(self.shows_subnets)..][..1],
                "q quit   ↑↓ chart a rule   c chart or breakdown   s sources or subnets",
            ),
        };
        let customers = has_customers.then_some(("customers", &frame.customers));
        let shown = Vec::from_iter(customers.iter().chain(shown).copied());
        let areas = Layout::vertical(shown.iter().map(|_| Fill(1))).split(sources);
        for (&(what, ranking), &area) in shown.iter().zip(areas.iter()) {
            draw_ranking(canvas, area, what, ranking);
        }
        canvas.render_widget(help.dim(), keys);
    }

    fn rule_table(&self, frame: &Frame) -> Table<'static> {
        let row = |rule: &RuleRates| {
            let figures = rule.rates.cells().into_iter().zip(COLOURS);
            let figures = figures.map(|(text, colour)| figure(text, colour));
            let names = [Cell::from(rule.name.clone()), rule.tier.name().into()];
            Row::new(
                names
                    .into_iter()
                    .chain(figures)
                    .chain([trend(self.history_of(rule)).into()]),
            )
        };
        let headings = RATE_HEADINGS.map(|it| Line::from(it).right_aligned());
        let headings = ["RULE".into(), "TIER".into()]
            .into_iter()
            .chain(headings)
            .chain(["TREND".into()]);
        let widths = [
            Max(frame
                .rules
                .iter()
                .map(|it| it.name.len())
                .fold(15, usize::max) as u16),
            Length(6),
            Length(11),
            Length(11),
            Length(14),
            Length(TREND as u16),
        ];
        Table::new(frame.rules.iter().map(row), widths)
            .header(Row::new(headings).bold())
            .highlight_symbol("> ")
            .row_highlight_style(Style::new().bold())
    }
}

fn figure(text: String, colour: Color) -> Cell<'static> {
    let style = if text == "0" {
        Style::new().dim()
    } else {
        Style::new().fg(colour)
    };
    Line::styled(text, style).right_aligned().into()
}

fn draw_breakdown(canvas: &mut ratatui::Frame<'_>, area: Rect, traffic: &Breakdown) {
    let tables = traffic.tables();
    // The middle column is for addresses, which may be long.
    let columns = Layout::horizontal([Length(22), Fill(1), Length(22)]).spacing(2);
    let columns = match area.width {
        WIDE.. => columns.constraints([Fill(2), Fill(3), Fill(2)]),
        _ => columns,
    };
    let halves: [Rect; 2] = area.layout(&Layout::vertical([Fill(1); 2]));
    let areas = halves.map(|half| half.layout::<3>(&columns));
    for ((title, rows), &area) in tables.into_iter().zip(areas.as_flattened()) {
        let rows = rows.iter().map(|it| {
            let colour = match it.volume.packets / 2.0 {
                half if it.volume.refused > half => Color::Red,
                half if it.volume.would_refuse > half => Color::Yellow,
                _ => Color::Reset,
            };
            let [packets, bits] =
                [it.volume.packets, it.volume.bits].map(|it| figure(short(it), colour));
            Row::new([it.value.clone().into(), packets, bits])
        });
        let units = Line::from(" pkt/s bit/s").right_aligned();
        let table = Table::new(rows, [Fill(1), Length(5), Length(5)]);
        canvas.render_widget(table.block(pane(format!("{title} ")).title(units)), area);
    }
}

fn draw_ranking(canvas: &mut ratatui::Frame<'_>, area: Rect, what: &str, ranking: &Ranking) {
    let [left, right] = area.layout(&Layout::horizontal([Fill(1); 2]).spacing(2));
    let table =
        |sources: &[Source], title, by: fn(Rates) -> f64, colour, last: fn(&Source) -> &str| {
            let row = |it: &Source| {
                Row::new([
                    printable(&it.source).into(),
                    figure(format!("{}/s", rate(by(it.rates))), colour),
                    last(it).to_owned().into(),
                ])
            };
            let widest = sources
                .iter()
                .map(|it| it.source.len())
                .fold(15, usize::max)
                .min(WIDEST_SOURCE);
            let table = match sources {
                [] if ranking.spread_thin => {
                    Table::new([Row::new(["None stands out".dim()])], [Fill(1)])
                }
                _ => Table::new(
                    sources.iter().map(row),
                    [Length(widest as u16), Length(12), Fill(1)],
                ),
            };
            table.block(pane(title))
        };
    let title = format!(
        "Busiest {what}, of {} ",
        format_count(ranking.sampled as u64)
    );
    canvas.render_widget(
        table(&ranking.busiest, title, Rates::all, Color::Reset, |it| {
            it.tier.name()
        }),
        left,
    );
    let refuses = ranking.most_refused.iter().any(|it| it.rates.refused > 0.0);
    let (title, colour) = match refuses || ranking.most_refused.is_empty() {
        true => (format!("Most refused {what} "), Color::Red),
        false => (format!("Would be most refused {what} "), Color::Yellow),
    };
    let table = table(
        &ranking.most_refused,
        title,
        Rates::over_limit,
        colour,
        |it| it.rule.as_deref().unwrap_or(""),
    );
    canvas.render_widget(table, right);
}
