// Package checkpoint keeps a job's state in files that are whole or absent.
package checkpoint

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
)

// A file is the magic, a version (4 bytes), the step (8), the state, and the
// SHA-256 of all before it. Numbers are little-endian.
const (
	magic       = "RMESHCKP"
	version     = 1
	headerBytes = len(magic) + 4 + 8
)

// ErrNewer marks a sound file in a later format than this program reads.
var ErrNewer = errors.New("written by a newer rankmesh")

func encode(w io.Writer, step int64, save func(io.Writer) error) error {
	sum := sha256.New()
	b := bufio.NewWriterSize(io.MultiWriter(w, sum), 256<<10)
	header := binary.LittleEndian.AppendUint32([]byte(magic), version)
	_, _ = b.Write(binary.LittleEndian.AppendUint64(header, uint64(step))) // Flush reports any error
	if err := save(b); err != nil {
		return err
	}
	if err := b.Flush(); err != nil {
		return err
	}
	_, err := w.Write(sum.Sum(nil))
	return err
}

// verify checks a whole file and returns the state in it.
func verify(f *os.File, step int64) (io.Reader, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	body := info.Size() - sha256.Size
	if body < int64(headerBytes) {
		return nil, fmt.Errorf("it is cut short, at %d bytes", info.Size())
	}
	header, stored, sum := make([]byte, headerBytes), make([]byte, sha256.Size), sha256.New()
	_, headerErr := f.ReadAt(header, 0)
	_, storedErr := f.ReadAt(stored, body)
	_, bodyErr := io.Copy(sum, io.NewSectionReader(f, 0, body))
	v, s := binary.LittleEndian.Uint32(header[len(magic):]), int64(binary.LittleEndian.Uint64(header[len(magic)+4:]))
	switch err := errors.Join(headerErr, storedErr, bodyErr); {
	case err != nil:
		return nil, err
	case !bytes.HasPrefix(header, []byte(magic)):
		return nil, errors.New("it is not a checkpoint")
	case !bytes.Equal(stored, sum.Sum(nil)):
		return nil, errors.New("its checksum is wrong, so it is torn or corrupt")
	case v != version:
		return nil, fmt.Errorf("%w, in format %d where this one reads %d: upgrade the program", ErrNewer, v, version)
	case s != step:
		return nil, fmt.Errorf("it holds step %d, which is not the step in its name", s)
	}
	return bufio.NewReaderSize(io.NewSectionReader(f, int64(headerBytes), body-int64(headerBytes)), 256<<10), nil
}
