//! One memory-mapped tensor.

use std::fs::File;
use std::path::Path;

use half::{bf16, f16};
use memmap2::{Mmap, MmapMut, MmapOptions};
use safetensors::Dtype;

use crate::{Error, Location};

pub struct Tensor {
    map: Mmap,
    dtype: Dtype,
    shape: Vec<usize>,
    transposed: bool,
}

impl Tensor {
    pub(crate) fn map(folder: &Path, location: &Location) -> Result<Self, Error> {
        let path = folder.join(&location.file);
        let file = File::open(&path).map_err(Error::io(&path))?;
        let (actual, expected) =
            (file.metadata().map_err(Error::io(&path))?.len(), location.offset + location.bytes as u64);
        if actual < expected {
            return Err(Error::Truncated { file: location.file.clone(), actual, expected });
        }
        // SAFETY: the range lies within the file. Artifacts and the hub's cache are never changed in place,
        // and a user's folder is documented as having to stay unchanged while it is read.
        #[allow(unsafe_code)]
        let map = unsafe { MmapOptions::new().offset(location.offset).len(location.bytes).map(&file) };
        let Location { dtype, shape, transposed, .. } = location.clone();
        Ok(Self { map: map.map_err(Error::io(&path))?, dtype, shape, transposed })
    }

    /// Builds an f32 tensor in memory from the rows that `read_row` gives, with the shape and orientation of
    /// `location`.
    pub(crate) fn of_rows(
        location: &Location,
        [rows, columns]: [usize; 2],
        read_row: impl Fn(usize, &mut [f32]),
    ) -> Result<Self, Error> {
        let failed = Error::io(Path::new(&location.file));
        let (mut memory, mut values) = (MmapMut::map_anon(rows * columns * 4).map_err(&failed)?, vec![0.0; columns]);
        let (row_step, column_step) = if location.transposed { (1, rows) } else { (columns, 1) };
        for row in 0..rows {
            read_row(row, &mut values);
            let elements = memory.as_chunks_mut().0[row * row_step..].iter_mut().step_by(column_step);
            elements.zip(&values).for_each(|(element, value)| *element = value.to_le_bytes());
        }
        // A packed matrix's own shape counts words.
        let (shape, transposed) =
            (if location.transposed { vec![columns, rows] } else { vec![rows, columns] }, location.transposed);
        Ok(Self { map: memory.make_read_only().map_err(failed)?, dtype: Dtype::F32, shape, transposed })
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The shape of [`Self::bytes`].
    pub fn stored_shape(&self) -> &[usize] {
        &self.shape
    }

    /// A matrix's rows and columns, however it is stored.
    fn size(&self) -> (usize, usize) {
        if self.transposed { (self.shape[1], self.shape[0]) } else { (self.shape[0], self.shape[1]) }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map
    }

    /// Fills `out` with one row of a matrix.
    pub(crate) fn read_row(&self, row: usize, out: &mut [f32]) {
        let (rows, columns) = self.size();
        if self.transposed { self.read(row, rows, out) } else { self.read(row * columns, 1, out) }
    }

    /// Every element, in the stored order.
    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.read(0, 1, &mut values);
        values
    }

    pub fn is_finite(&self) -> bool {
        const PIECE: usize = 4096;
        let (count, mut values) = (self.shape.iter().product(), [0.0; PIECE]);
        (0..count).step_by(PIECE).all(|start| {
            let values = &mut values[..PIECE.min(count - start)];
            self.read(start, 1, values);
            values.iter().all(|value| value.is_finite())
        })
    }

    pub(crate) fn read(&self, start: usize, stride: usize, out: &mut [f32]) {
        fn convert<const N: usize>(bytes: &[u8], stride: usize, out: &mut [f32], decode: impl Fn([u8; N]) -> f32) {
            let elements = bytes.as_chunks::<N>().0;
            // This case has a loop of its own so that it vectorises.
            if stride == 1 {
                out.iter_mut().zip(elements).for_each(|(out, element)| *out = decode(*element));
            } else {
                out.iter_mut().zip(elements.iter().step_by(stride)).for_each(|(out, element)| *out = decode(*element));
            }
        }
        let bytes = &self.map[start * self.dtype.bitsize() / 8..];
        match self.dtype {
            Dtype::F32 => convert(bytes, stride, out, f32::from_le_bytes),
            Dtype::F16 => convert(bytes, stride, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Dtype::BF16 => convert(bytes, stride, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            other => unreachable!("{other} is read as codes"),
        }
    }
}
