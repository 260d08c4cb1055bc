//! Weights that are computed as a model loads, since its file has them in another form or not at all.

use std::ops::Range;

use half::{bf16, f16};

use super::tensors::Tensors;
use crate::{
    DType, Result,
    format::{Listed, Tensor},
    graph::Weight,
    network::{Extent, Origin, ReadSource, Recipe, Run},
};

/// A tensor by name, with how many numbers it must have. Its shape does not matter.
pub(super) type Numbers = (String, usize);

impl Tensors<'_> {
    /// An `F32` weight of this `[rows, columns]` that `compute` makes of some small tensors.
    pub fn computed(
        &mut self,
        name: &str,
        [rows, columns]: [usize; 2],
        sources: &[Numbers],
        compute: impl Fn(&[Vec<f32>]) -> Vec<f32> + Send + Sync + 'static,
    ) -> Result<Weight> {
        let mut tensors = Vec::new();
        for (source, count) in sources {
            let found = self.shape(source).filter(|shape| shape.iter().product::<usize>() == *count);
            tensors.push(self.find(source, found.unwrap_or(&[*count]))?);
        }
        let formats = Vec::from_iter(tensors.iter().zip(sources).map(|(tensor, (_, count))| (tensor.dtype, *count)));
        let make = move |read: &ReadSource<'_>, _: Range<usize>| {
            let decode = |(source, &(dtype, count))| decoded(read, source, dtype, 0..count);
            let numbers = formats.iter().enumerate().map(decode).collect::<Result<Vec<_>>>()?;
            Ok(encoded(&compute(&numbers), DType::F32))
        };
        let sources = tensors.into_iter().map(extent).collect();
        let recipe = Recipe { sources, grain: 4 * rows * columns, make: Box::new(make) };
        Ok(self.declare_recipe(name, recipe, DType::F32, [rows, columns]))
    }

    /// A vector that has `number` in every column.
    pub fn constant(&mut self, number: f32, columns: usize) -> Result<Weight> {
        self.computed("a constant", [1, columns], &[], move |_| vec![number; columns])
    }

    /// A stack of `count` matrices, each the transpose of a part of one in a tensor of the shape
    /// `[width, height, count]`. Row `r` of a result is column `r * step + first` in the first `columns` rows there.
    pub fn transposed(
        &mut self,
        name: &str,
        shape @ [width, height, count]: [usize; 3],
        [first, step]: [usize; 2],
        columns: usize,
    ) -> Result<Weight> {
        let as_matrix = [width, height * count];
        let tensor = self.find(name, if self.shape(name) == Some(&as_matrix) { &as_matrix } else { &shape })?;
        let from = tensor.dtype;
        // Blocks of a quantised format run along the rows, so its transpose is kept in halves.
        let to = if matches!(from, DType::F32 | DType::BF16) { from } else { DType::F16 };
        let rows = width / step;
        let grain = to.bytes(rows * columns);
        let make = move |read: &ReadSource<'_>, bytes: Range<usize>| {
            let mut made = Vec::new();
            for start in (bytes.start / grain..bytes.end / grain).map(|matrix| matrix * width * height) {
                let numbers = decoded(read, 0, from, start..start + width * columns)?;
                let turned = (first..width).step_by(step).flat_map(|column| numbers[column..].iter().step_by(width));
                made.extend(encoded(&Vec::from_iter(turned.copied()), to));
            }
            Ok(made)
        };
        let recipe = Recipe { sources: vec![extent(tensor)], grain, make: Box::new(make) };
        Ok(self.declare_recipe(&tensor.name, recipe, to, [count * rows, columns]))
    }

    /// Every `step`th row, from the `first`, of the MXFP4 that a folder keeps as `name.blocks` and `name.scales`.
    pub fn microscaled(
        &mut self,
        name: &str,
        [columns, rows, count]: [usize; 3],
        [first, step]: [usize; 2],
    ) -> Result<Weight> {
        let blocks = columns.div_ceil(32);
        let codes = self.other(&format!("{name}.blocks"), "U8", &[16, blocks, rows, count])?;
        let scales = self.other(&format!("{name}.scales"), "U8", &[blocks, rows, count])?;
        let grain = DType::MXFP4.bytes(32 * blocks);
        let make = move |read: &ReadSource<'_>, bytes: Range<usize>| {
            let wanted = bytes.start / grain * step * blocks..bytes.end / grain * step * blocks;
            let codes = read(0, 16 * wanted.start..16 * wanted.end)?;
            let scales = read(1, wanted)?;
            let mut made = Vec::with_capacity(bytes.len());
            for (codes, scales) in codes.chunks(16 * blocks).zip(scales.chunks(blocks)).skip(first).step_by(step) {
                for (codes, &scale) in codes.as_chunks::<16>().0.iter().zip(scales) {
                    // There, a byte has two neighbours. In a GGUF it has one of each half of the block.
                    let code = |index: usize| codes[index / 2] >> (index % 2 * 4) & 15;
                    made.push(scale);
                    made.extend(std::array::from_fn::<u8, 16, _>(|index| code(index) | code(index + 16) << 4));
                }
            }
            Ok(made)
        };
        let bytes_of =
            |it: &Listed| Extent { part: it.part, bytes: it.offset..it.offset + it.shape.iter().product::<usize>() };
        let recipe = Recipe { sources: vec![bytes_of(codes), bytes_of(scales)], grain, make: Box::new(make) };
        Ok(self.declare_recipe(&codes.name, recipe, DType::MXFP4, [count * rows / step, columns]))
    }

    /// A few whole numbers that a folder keeps as a tensor, and a GGUF as a setting.
    pub fn integers(&self, name: &str, count: usize) -> Result<Vec<usize>> {
        let tensor = self.other(name, "I64", &[count])?;
        let mut bytes = vec![0; 8 * count];
        self.index.parts[tensor.part].read_exact_at(tensor.offset, &mut bytes)?;
        Ok(bytes.as_chunks().0.iter().map(|&bytes| usize::from_le_bytes(bytes)).collect())
    }

    fn declare_recipe(&mut self, name: &str, recipe: Recipe, dtype: DType, [rows, columns]: [usize; 2]) -> Weight {
        let weight = Weight { id: self.origins.len(), dtype, rows, columns };
        let runs = vec![Run { rows: 0..rows, part: 0, offset: 0 }];
        let origin = Origin { name: name.to_owned(), recipe: Some(recipe.into()), runs, stride: weight.row_bytes() };
        self.origins.insert(weight.id, origin);
        weight
    }
}

impl<'a> Tensors<'a> {
    /// A tensor of a type that is none of a weight's.
    fn other(&self, name: &str, kind: &str, shape: &[usize]) -> Result<&'a Listed> {
        let index = self.index;
        let found = index.others.get(name).filter(|tensor| tensor.element.name == kind);
        let missing = || index.metadata.invalid(format!("tensor {:?} is missing, or not {kind}", index.spelling(name)));
        let tensor = found.ok_or_else(missing)?;
        self.check_shape(&tensor.name, &tensor.shape, shape).map(|()| tensor)
    }
}

fn extent(tensor: &Tensor) -> Extent {
    Extent {
        part: tensor.part,
        bytes: tensor.offset..tensor.offset + tensor.dtype.bytes(tensor.shape.iter().product()),
    }
}

fn decoded(read: &ReadSource<'_>, source: usize, dtype: DType, numbers: Range<usize>) -> Result<Vec<f32>> {
    let mut out = vec![0.0; numbers.len()];
    dtype.decode(&read(source, dtype.bytes(numbers.start)..dtype.bytes(numbers.end))?, &mut out);
    Ok(out)
}

/// In halves, unless `dtype` is one of the other two plain formats.
fn encoded(numbers: &[f32], dtype: DType) -> Vec<u8> {
    match dtype {
        DType::F32 => numbers.iter().flat_map(|number| number.to_le_bytes()).collect(),
        DType::BF16 => numbers.iter().flat_map(|&number| bf16::from_f32(number).to_le_bytes()).collect(),
        _ => numbers.iter().flat_map(|&number| f16::from_f32(number).to_le_bytes()).collect(),
    }
}
