//! Prints figures, and ratios beside their targets.

/// What a ratio should be.
#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    /// It is only reported.
    None,
}

pub fn heading(title: &str) {
    println!("\n{title}");
}

pub fn figure(name: &str, value: f64, unit: &str) {
    println!("  {name:<58}{value:>10.1} {unit}");
}

pub fn ratio(name: &str, value: f64, target: Target) {
    let judged = |words, bound: f64, met| {
        format!("   {words} {bound}: {}", if met { "met" } else { "MISSED" })
    };
    let judgement = match target {
        Target::AtLeast(bound) => judged("at least", bound, value >= bound),
        Target::AtMost(bound) => judged("at most", bound, value <= bound),
        Target::None => String::new(),
    };
    println!("  {name:<58}{value:>10.2} ×{judgement}");
}

/// Measures each contender in turn, `rounds` times over, and gives each one's median.
/// Taking turns spreads a noisy neighbour over all of them.
pub fn medians<T, const N: usize>(
    rounds: usize,
    contenders: [T; N],
    mut measure: impl FnMut(&T) -> f64,
) -> [f64; N] {
    let mut samples = [const { Vec::new() }; N];
    for _ in 0..rounds {
        for (contender, samples) in contenders.iter().zip(&mut samples) {
            samples.push(measure(contender));
        }
    }
    samples.map(|mut samples| {
        samples.sort_by(f64::total_cmp);
        samples[rounds / 2]
    })
}
