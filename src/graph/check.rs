//! The shapes that each operation takes.

use super::{
    Attend, AttentionForm, Experts, Function, Heads, MAX_EXPERTS, MAX_TAPS, MAX_TOP_K, NgramHash, Node, Norm, Op,
    Recurrence, RecurrentHeads, SelectBlocks, Value, Weight,
};
use crate::{DType, Result, error::require};

/// Far above any real model, and small enough that an index is exact in an `f32`.
const MAX_WIDTH: usize = 1 << 24;
const MAX_HEAD_SIZE: usize = 512;
/// A latent key has the rotated dimensions beside a value.
const MAX_LATENT_KEY_SIZE: usize = MAX_HEAD_SIZE + 128;
const MAX_RECURRENT_SIZE: usize = 256;
const MAX_INDEXER_HEADS: usize = 64;
const MAX_EXPERT_GROUPS: usize = 32;

/// An operation that is to follow `nodes`.
pub(super) struct Candidate<'a> {
    pub nodes: &'a [Node],
    pub op: &'a Op,
    pub width: usize,
}

impl Candidate<'_> {
    pub fn check(&self) -> Result<()> {
        let &Self { nodes, op, width } = self;
        require!(op.inputs().iter().all(|value| value.0 < nodes.len()), "{op:?} reads a value of another graph");
        require!((1..=MAX_WIDTH).contains(&width), "a width must be from 1 to {MAX_WIDTH}, not {width}");
        match *op {
            Op::Input { .. } | Op::Angles { divisors: None, .. } | Op::Broadcast { .. } => {}
            Op::Embed { table, .. } => check_matrix(table)?,
            Op::RmsNorm { norm: Norm { gain, .. }, .. } => {
                check_vector(gain)?;
                check_matrix(gain)?;
                require!(width.is_multiple_of(gain.columns), "a gain of {} cannot norm {width} columns", gain.columns);
            }
            Op::MatMul { x, weight } => check_matrix(weight).and(self.fits(x, weight.columns))?,
            Op::Bias { x, bias: vector } | Op::Gain { x, gain: vector } => {
                check_vector(vector).and(self.fits(x, vector.columns))?
            }
            Op::Scale { factor, .. } | Op::Map { function: Function::SoftCap(factor), .. } => {
                require!(factor.is_normal(), "{factor} cannot be a scale")
            }
            Op::Map { .. } => {}
            Op::Angles { divisors: Some(divisors), .. } => {
                check_vector(divisors)?;
                require!(2 * divisors.columns == width, "each rotary frequency needs one divisor");
            }
            Op::Rope { angles, head_size, .. } => {
                let rotated = self.width_of(angles);
                require!(
                    head_size % 2 == 0
                        && rotated.is_multiple_of(2)
                        && rotated <= head_size
                        && width.is_multiple_of(head_size),
                    "cannot rotate {rotated} dimensions in heads of {head_size}, in a width of {width}"
                );
            }
            Op::Attention { .. } | Op::Attend(_) => op.as_attention().map_or(Ok(()), |it| self.attention(it))?,
            Op::SelectBlocks(SelectBlocks { q, k, heads, block_rows, .. }) => {
                check_heads(heads, MAX_HEAD_SIZE)?;
                require!(
                    heads.keys == 1 && heads.queries <= MAX_INDEXER_HEADS && (1..=MAX_WIDTH).contains(&block_rows),
                    "blocks of {block_rows} cannot be selected by {heads:?}"
                );
                self.fits(q, heads.queries * heads.size).and(self.fits(k, heads.size))?;
            }
            Op::Gated { up: other, .. } | Op::Add { b: other, .. } | Op::Multiply { b: other, .. } => {
                self.fits(other, width)?
            }
            Op::TopK { x, count } | Op::Route { x, count, .. } => check_selection(count, self.width_of(x))?,
            Op::RouteSigmoid { x, bias, count, .. } => {
                check_selection(count, self.width_of(x))?;
                check_vector(bias).and(self.fits(x, bias.columns))?;
            }
            Op::RouteGroups { x, bias, count, groups, kept_groups, .. } => {
                let experts = self.width_of(x);
                require!(
                    groups <= MAX_EXPERT_GROUPS
                        && experts.is_multiple_of(groups)
                        && experts >= 2 * groups
                        && (1..=groups).contains(&kept_groups),
                    "cannot keep {kept_groups} of {groups} groups of {experts} experts"
                );
                check_selection(count, experts / groups * kept_groups)?;
                bias.map_or(Ok(()), |bias| check_vector(bias).and(self.fits(x, bias.columns)))?;
            }
            Op::Convolve { taps, .. } => {
                check_vector(taps)?;
                require!(
                    taps.columns.is_multiple_of(width) && (2..=MAX_TAPS).contains(&(taps.columns / width)),
                    "a convolution needs 2 to {MAX_TAPS} taps for each of {width} columns, not {} in all",
                    taps.columns
                );
            }
            Op::Mixture { x, routes, experts } | Op::AdjustedMixture { x, routes, experts } => {
                self.mixture(x, routes, experts)?
            }
            Op::Reroute { table, .. } => {
                check_singles(table, 1, table.columns.clamp(1, MAX_EXPERTS))?;
                require!(width.is_multiple_of(2), "routes cannot have {width} columns");
            }
            Op::Reduce { x, each, times } => self.fits(x, width * each * times)?,
            Op::Join { a, b, heads } => require!(
                [a, b].into_iter().all(|part| self.width_of(part).is_multiple_of(2 * heads)),
                "{op:?} needs heads of even sizes"
            ),
            Op::MatMulHeads { x, weight, heads } => {
                check_matrix(weight).and(self.fits(x, heads.saturating_mul(weight.columns)))?;
                require!(weight.rows.is_multiple_of(heads), "{} rows do not make {heads} heads", weight.rows);
            }
            Op::Recur(recurrence) => self.recurrence(recurrence)?,
            Op::EmbedNgrams { tokens, table, ref hash } => self.ngrams(tokens, table, hash)?,
        }
        Ok(())
    }

    fn attention(&self, attend: Attend) -> Result<()> {
        let Attend { q, k, v, blocks, heads, form, cache } = attend;
        let AttentionForm { latent, sinks, soft_cap, temperature, block_rows } = form;
        check_heads(heads, if latent.is_some() { MAX_LATENT_KEY_SIZE } else { MAX_HEAD_SIZE })?;
        self.fits(q, heads.queries.saturating_mul(heads.size))?;
        k.into_iter().chain(v).try_for_each(|fresh| self.fits(fresh, heads.cache_width()))?;
        require!(v.is_some() == (k.is_some() && latent.is_none()), "{attend:?} has values too many or too few");
        require!(
            latent.is_none_or(|size| size % 8 == 0 && size <= heads.size.min(MAX_HEAD_SIZE) && heads.window.is_none()),
            "{heads:?} cannot hold values of {latent:?}"
        );
        let fills = |it: Attend| it.cache == cache && it.state() == attend.state() && it.heads.size == heads.size;
        require!(
            k.is_some() || self.nodes.iter().filter_map(|node| node.op.as_attention()).any(fills),
            "no earlier layer has a cache for {heads:?} to share"
        );
        sinks.map_or(Ok(()), |sinks| check_singles(sinks, 1, heads.queries))?;
        require!(soft_cap.is_none_or(|cap| cap.is_normal() && cap > 0.0), "{soft_cap:?} cannot cap scores");
        require!(temperature.is_none_or(|(_, period)| (1..=MAX_WIDTH).contains(&period)), "{form:?} has no period");
        let can_be_sparse = block_rows > 0 && heads.window.is_none() && sinks.is_none() && temperature.is_none();
        require!(blocks.is_none() || can_be_sparse, "{attend:?} cannot be sparse");
        Ok(())
    }

    fn mixture(&self, x: Value, routes: Value, experts: Experts) -> Result<()> {
        let Experts { gate, up, down, count, first, total, .. } = experts;
        [gate, up, down].into_iter().try_for_each(check_matrix)?;
        require!(
            (1..=total).contains(&count) && total <= MAX_EXPERTS && first < total,
            "a layer can have from 1 to {MAX_EXPERTS} experts, not {count} of {total}"
        );
        require!(
            [gate.rows, up.rows, down.rows] == [down.columns, down.columns, self.width].map(|rows| count * rows),
            "the stacks of {experts:?} do not fit each other"
        );
        for (adjustment, columns) in [(experts.inner, 2 * down.columns), (experts.outer, self.width)] {
            adjustment.map_or(Ok(()), |it| check_singles(it.table(), count, columns))?;
        }
        self.fits(x, gate.columns).and(self.fits(x, up.columns))?;
        self.fits(routes, self.width_of(routes).next_multiple_of(2).min(2 * MAX_TOP_K))
    }

    fn recurrence(&self, Recurrence { q, k, v, gate, step, rule, shape, parameters, .. }: Recurrence) -> Result<()> {
        let RecurrentHeads { heads, key_heads, key_size, value_size, taps, .. } = shape;
        require!(
            [key_size, value_size].iter().all(|size| size % 8 == 0 && (8..=MAX_RECURRENT_SIZE).contains(size)),
            "a recurrent head's sizes must be multiples of 8 up to {MAX_RECURRENT_SIZE}, not {key_size} and {value_size}"
        );
        require!(heads.is_multiple_of(key_heads), "{heads} recurrent heads cannot share {key_heads} key heads");
        require!((2..=MAX_TAPS).contains(&taps), "a convolution needs 2 to {MAX_TAPS} taps, not {taps}");
        [q, k].into_iter().try_for_each(|it| self.fits(it, key_heads * key_size))?;
        [v, gate].into_iter().try_for_each(|it| self.fits(it, heads * value_size))?;
        [step].into_iter().chain(rule.beta()).try_for_each(|it| self.fits(it, heads))?;
        check_singles(parameters, 1, heads * shape.parameters_a_head())
    }

    fn ngrams(&self, tokens: Value, table: Weight, hash: &NgramHash) -> Result<()> {
        // This table alone may have any number of rows.
        check_matrix(Weight { rows: 1, ..table })?;
        let longest = hash.multipliers.len();
        require!(
            (2..=self.width_of(tokens)).contains(&longest) && hash.heads.len().is_multiple_of(longest - 1),
            "{} heads cannot share n-grams of up to {longest} tokens",
            hash.heads.len()
        );
        let is_inside = |rows: &std::ops::Range<usize>| !rows.is_empty() && rows.end <= table.rows;
        require!(hash.heads.iter().all(is_inside), "the n-gram heads reach beyond a table of {} rows", table.rows);
        Ok(())
    }

    fn width_of(&self, value: Value) -> usize {
        self.nodes[value.0].width
    }

    fn fits(&self, value: Value, expected: usize) -> Result<()> {
        let found = self.width_of(value);
        require!(found == expected, "{:?} needs an input of width {expected}, not {found}", self.op);
        Ok(())
    }
}

fn check_heads(heads: Heads, largest: usize) -> Result<()> {
    let Heads { queries, keys, size, window, .. } = heads;
    require!(size % 8 == 0 && size <= largest, "a head size must be a multiple of 8 up to {largest}, not {size}");
    require!(window.is_none_or(|it| (1..=MAX_WIDTH).contains(&it)), "{heads:?} has no usable window");
    require!(queries.is_multiple_of(keys), "{queries} query heads cannot share {keys} key heads");
    Ok(())
}

fn check_selection(count: usize, width: usize) -> Result<()> {
    let most = MAX_TOP_K.min(width);
    require!(count <= most, "top-k can select at most {most} here, not {count}");
    Ok(())
}

fn check_matrix(Weight { dtype, rows, columns, .. }: Weight) -> Result<()> {
    let multiple = dtype.block_weights().max(4);
    require!(
        (1..=MAX_WIDTH).contains(&rows) && (1..=MAX_WIDTH).contains(&columns) && columns % multiple == 0,
        "a {dtype} weight cannot have {rows} rows of {columns}: a row must be a multiple of {multiple}"
    );
    Ok(())
}

fn check_vector(Weight { dtype, rows, .. }: Weight) -> Result<()> {
    require!(rows == 1 && dtype.suits_vectors(), "a vector must be one row of F32, F16 or BF16, not {rows} of {dtype}");
    Ok(())
}

fn check_singles(weight: Weight, rows: usize, columns: usize) -> Result<()> {
    let expected = Weight { dtype: DType::F32, rows, columns, ..weight };
    require!(weight == expected, "{weight:?} must be {rows} rows of {columns} in F32");
    Ok(())
}
