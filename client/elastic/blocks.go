package elastic

import "io"

const blockBytes = 1 << 20

// blocks is the memory that a state is saved into. It grows without copying, and
// serves one checkpoint after another.
type blocks struct {
	all  [][]byte
	size int
}

func (b *blocks) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		if b.size == len(b.all)*blockBytes {
			b.all = append(b.all, make([]byte, blockBytes))
		}
		n := copy(b.all[b.size/blockBytes][b.size%blockBytes:], rest)
		rest, b.size = rest[n:], b.size+n
	}
	return len(p), nil
}

// fill saves the parts, and returns a function that writes out any of them until
// the next call.
func (b *blocks) fill(parts []int, save func(int, io.Writer) error) (saved func(int, io.Writer) error, size int, err error) {
	b.size = 0
	spans := map[int][2]int{}
	for _, part := range parts {
		start := b.size
		if err := save(part, b); err != nil {
			return nil, 0, err
		}
		spans[part] = [2]int{start, b.size}
	}
	used := (b.size + blockBytes - 1) / blockBytes
	clear(b.all[used:])
	b.all = b.all[:used]
	return func(part int, w io.Writer) error {
		for at, end := spans[part][0], spans[part][1]; at < end; {
			rest := b.all[at/blockBytes][at%blockBytes:]
			n, err := w.Write(rest[:min(len(rest), end-at)])
			if err != nil {
				return err
			}
			at += n
		}
		return nil
	}, b.size, nil
}
