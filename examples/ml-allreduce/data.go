package main

import (
	"bufio"
	"bytes"
	"compress/gzip"
	_ "embed"
	"encoding/binary"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// digitsCSV is the test set of "Optical Recognition of Handwritten Digits" by
// E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository, as
// scikit-learn ships it. A row holds 8×8 pixels from 0 to 16, and then the digit.
//
//go:embed digits.csv.gz
var digitsCSV []byte

// A dataset holds labelled images of one size.
type dataset struct {
	pixels, labels []byte
	width          int     // pixels in an image
	white          float32 // the highest value of a pixel
}

func (d *dataset) image(i int) []byte { return d.pixels[i*d.width:][:d.width] }

// loadData reads the IDX files in dir, or the embedded digits if dir is empty.
func loadData(dir string) (train, test dataset, err error) {
	if dir == "" {
		return loadDigits()
	}
	if train, err = loadIDX(dir, "train"); err != nil {
		return train, test, err
	}
	if test, err = loadIDX(dir, "t10k"); err == nil && test.width != train.width {
		err = fmt.Errorf("in %q, training images have %d pixels and test images %d; use the files of one data set", dir, train.width, test.width)
	}
	return train, test, err
}

// loadDigits holds every fifth image out for testing.
func loadDigits() (train, test dataset, err error) {
	train = dataset{width: 64, white: 16}
	test = train
	text, err := gzip.NewReader(bytes.NewReader(digitsCSV))
	if err != nil {
		return train, test, err
	}
	rows, err := csv.NewReader(text).ReadAll()
	for i, row := range rows {
		values := make([]byte, len(row))
		for j, field := range row {
			value, err := strconv.ParseUint(field, 10, 8)
			if err != nil {
				return train, test, err
			}
			values[j] = byte(value)
		}
		d := &train
		if i%5 == 0 {
			d = &test
		}
		d.pixels, d.labels = append(d.pixels, values[:d.width]...), append(d.labels, values[d.width])
	}
	return train, test, err
}

func loadIDX(dir, part string) (dataset, error) {
	pixels, count, err := readIDX(dir, part+"-images-idx3-ubyte", 3)
	if err != nil {
		return dataset{}, err
	}
	labels, _, err := readIDX(dir, part+"-labels-idx1-ubyte", 1)
	if err == nil && len(labels) != count {
		err = fmt.Errorf("in %q, %s has %d images but %d labels; use the files of one data set", dir, part, count, len(labels))
	}
	return dataset{pixels: pixels, labels: labels, width: len(pixels) / count, white: 255}, err
}

// readIDX returns the bytes of an array, and the length of its first dimension.
func readIDX(dir, name string, dimensions byte) (data []byte, count int, err error) {
	// Some archives of MNIST spell the names with a dot.
	for _, spelling := range []string{name + ".gz", name, strings.Replace(name, "-idx", ".idx", 1)} {
		path := filepath.Join(dir, spelling)
		file, err := os.Open(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, 0, fmt.Errorf("%w; --data takes a readable directory of IDX files", err)
		}
		data, count, err = parseIDX(bufio.NewReader(file), dimensions)
		file.Close()
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return nil, 0, fmt.Errorf("%q is truncated (%w); download it again", path, err)
		} else if err != nil {
			return nil, 0, fmt.Errorf("%q is unusable: %w; download it again", path, err)
		}
		return data, count, nil
	}
	return nil, 0, fmt.Errorf("found neither %s nor %[1]s.gz in %q; --data takes a directory with the four IDX files of MNIST or Fashion-MNIST", name, dir)
}

func parseIDX(file *bufio.Reader, dimensions byte) (data []byte, count int, err error) {
	var r io.Reader = file
	// Browsers unpack files without renaming them, so the content decides.
	if magic, _ := file.Peek(2); string(magic) == "\x1f\x8b" {
		if r, err = gzip.NewReader(file); err != nil {
			return nil, 0, err
		}
	}
	header := make([]uint32, 1+dimensions)
	if err := binary.Read(r, binary.BigEndian, header); err != nil {
		return nil, 0, err
	}
	shape, size := header[1:], 1.0
	for _, n := range shape {
		size *= float64(n)
	}
	if header[0] != 0x800+uint32(dimensions) || slices.Contains(shape, 0) || size > 1<<40 {
		return nil, 0, fmt.Errorf("it does not start as an IDX array of bytes with %d dimensions", dimensions)
	}
	// Memory follows what the file holds, not what its header claims.
	data, err = io.ReadAll(io.LimitReader(r, int64(size)+1))
	if len(data) < int(size) && (err == nil || errors.Is(err, io.ErrUnexpectedEOF)) {
		err = fmt.Errorf("%w after %d of %.0f bytes", io.ErrUnexpectedEOF, len(data), size)
	} else if len(data) > int(size) {
		err = fmt.Errorf("it holds more than the %.0f bytes that its header announces", size)
	}
	return data, int(shape[0]), err
}
