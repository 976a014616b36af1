package main

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func idx(shape ...uint32) []byte {
	file, _ := binary.Append(nil, binary.BigEndian, append([]uint32{0x800 + uint32(len(shape))}, shape...))
	size := uint32(1)
	for _, n := range shape {
		size *= n
	}
	for i := range size {
		file = append(file, byte(i))
	}
	return file
}

func gzipped(data []byte) []byte {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, _ = w.Write(data) // a buffer takes every write
	w.Close()
	return b.Bytes()
}

const trainImages = "train-images-idx3-ubyte.gz"

// idxDir holds a data set in every form that is met in the wild.
func idxDir(t *testing.T, trainingImages []byte) string {
	dir := t.TempDir()
	for name, content := range map[string][]byte{
		trainImages:                 trainingImages,
		"train-labels-idx1-ubyte":   idx(5),
		"t10k-images.idx3-ubyte":    idx(2, 3, 4),
		"t10k-labels-idx1-ubyte.gz": idx(2),
	} {
		if err := os.WriteFile(filepath.Join(dir, name), content, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func TestIDXPlainOrGzipped(t *testing.T) {
	train, test, err := loadData(idxDir(t, gzipped(idx(5, 3, 4))))
	if err != nil || train.image(4)[11] != 59 || !slices.Equal(train.labels, []byte{0, 1, 2, 3, 4}) || len(test.labels) != 2 {
		t.Errorf("got %v and %v: %v", train, test, err)
	}
}

func TestBadDataNamesFileCauseAndRemedy(t *testing.T) {
	expect := func(dir string, mentions ...string) {
		t.Helper()
		_, _, err := loadData(dir)
		for _, mention := range mentions {
			if err == nil || !strings.Contains(err.Error(), mention) {
				t.Errorf("got %v, want a mention of %q", err, mention)
			}
		}
	}
	good := idx(5, 3, 4)
	for _, whole := range [][]byte{good, gzipped(good)} {
		for n := 0; n < len(whole); n += 3 {
			expect(idxDir(t, whole[:n]), trainImages, "truncated", "download it again")
		}
	}
	flipped := gzipped(good)
	flipped[len(flipped)-5]++
	expect(idxDir(t, flipped), trainImages, "checksum")
	expect(idxDir(t, []byte("<html>404 Not Found</html>")), trainImages, "IDX")
	expect(idxDir(t, idx(0, 3, 4)), trainImages, "IDX")
	expect(idxDir(t, slices.Concat(good[:4], []byte{0x7f}, good[5:])), "truncated", "after 60 of")
	expect(idxDir(t, append(idx(5, 3, 4), 0)), "more than the 60 bytes")
	expect(idxDir(t, idx(6, 3, 4)), "6 images but 5 labels")
	expect(idxDir(t, idx(5, 3, 3)), "9 pixels")
	expect(t.TempDir(), trainImages, "--data")
	expect("digits.csv.gz", "--data takes")
}
