//! Products with a file's matrices, and the scales and biases that may come with them.

use std::ops::Range;

use super::Net;
use crate::{
    Result,
    graph::{Value, Weight},
    network::SplitAxis,
};

impl Net<'_> {
    /// Products of `x` with each named matrix.
    pub fn linear<const N: usize>(&mut self, x: Value, parts: [(&str, usize); N]) -> Result<[Value; N]> {
        let mut values = [x; N];
        for (value, (name, rows)) in values.iter_mut().zip(parts) {
            let weight = self.weight(name, rows, self.graph.width(x))?;
            let product = self.graph.matmul(x, weight);
            *value = self.apply_any_scale(product, name)?;
        }
        for (value, (name, _)) in values.iter_mut().zip(parts) {
            *value = self.add_any_bias(*value, name)?;
        }
        Ok(values)
    }

    /// Products of `x` with each of the matrices that one tensor holds one after another.
    pub fn fused_linear<const N: usize>(&mut self, x: Value, name: &str, rows: [usize; N]) -> Result<[Value; N]> {
        self.interleaved_linear(x, name, 1, rows)
    }

    /// The same for a tensor that has so many `rows` of each matrix in turn, for each of its `heads`.
    pub fn interleaved_linear<const N: usize>(
        &mut self,
        x: Value,
        name: &str,
        heads: usize,
        rows: [usize; N],
    ) -> Result<[Value; N]> {
        let each: usize = rows.iter().sum();
        let total = heads.saturating_mul(each);
        let tensor = self.named(&format!("{name}.weight"));
        // Before anything is allocated for each head.
        self.tensors.find(&tensor, &[self.graph.width(x), total])?;
        let mut values = [x; N];
        let mut first = 0;
        for (value, rows) in values.iter_mut().zip(rows) {
            let runs = Vec::from_iter((0..heads).map(|head| head * each + first..head * each + first + rows));
            let weight = self.tensors.rows(&tensor, &[self.graph.width(x), total], &runs)?;
            let product = self.graph.matmul(x, weight);
            let scaled = self.apply_any_scale(product, name)?;
            *value = self.add_any_part_of_bias(scaled, name, total, runs)?;
            first += rows;
        }
        Ok(values)
    }

    /// A product that takes a block's heads or columns back to the model's width.
    pub fn project_back(&mut self, x: Value, name: &str, axis: SplitAxis) -> Result<Value> {
        let weight = self.weight(name, self.config.width, self.graph.width(x))?;
        // Before the product, so that the devices' parts of it have only to be added up.
        let x = self.apply_any_scale(x, name)?;
        let product = self.graph.matmul(x, weight);
        let product = self.split_along(axis, product);
        self.add_any_bias(product, name)
    }

    pub fn weight(&mut self, name: &str, rows: usize, columns: usize) -> Result<Weight> {
        self.tensors.matrix(&self.named(&format!("{name}.weight")), rows, columns)
    }

    /// `x` times the single number in a tensor.
    pub fn scale_by(&mut self, x: Value, tensor: String) -> Result<Value> {
        let width = self.graph.width(x);
        let gain =
            self.tensors.computed(&tensor.clone(), [1, width], &[(tensor, 1)], move |it| vec![it[0][0]; width])?;
        Ok(self.graph.gain(x, gain))
    }

    /// NVFP4's blocks are relative to a scale for the whole tensor. A scale for its input serves only engines that
    /// round the input to that format too.
    fn apply_any_scale(&mut self, x: Value, name: &str) -> Result<Value> {
        self.tensors.pass_over(&self.named(&format!("{name}.input_scale")));
        let scale = self.named(&format!("{name}.scale"));
        if self.tensors.has(&scale) { self.scale_by(x, scale) } else { Ok(x) }
    }

    fn add_any_bias(&mut self, x: Value, name: &str) -> Result<Value> {
        let bias = self.named(&format!("{name}.bias"));
        if !self.tensors.has(&bias) {
            return Ok(x);
        }
        let bias = self.tensors.matrix(&bias, 1, self.graph.width(x))?;
        Ok(self.graph.bias(x, bias))
    }

    fn add_any_part_of_bias(&mut self, x: Value, name: &str, total: usize, runs: Vec<Range<usize>>) -> Result<Value> {
        let name = self.named(&format!("{name}.bias"));
        if !self.tensors.has(&name) {
            return Ok(x);
        }
        let pick = move |it: &[Vec<f32>]| runs.iter().flat_map(|run| &it[0][run.clone()]).copied().collect();
        let bias = self.tensors.computed(&name, [1, self.graph.width(x)], &[(name.clone(), total)], pick)?;
        Ok(self.graph.bias(x, bias))
    }
}
