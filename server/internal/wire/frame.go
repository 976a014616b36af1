package wire

import "encoding/binary"

// HTTP/2's framing, as far as a connection has to follow it.
const (
	clientPreface = 24 // bytes that precede a client's first frame
	frameHeader   = 9
	frameSize     = 16 << 10 // the most that gRPC puts in one

	typeData         = 0
	typeWindowUpdate = 8
	flagPadded       = 0x8
)

// frameState follows the frames in one direction of a connection.
type frameState struct {
	header [frameHeader]byte
	have   int // bytes of the header seen
	left   int // bytes of the payload to come
	data   bool
	stream uint32
}

// takeHeader takes bytes of a header from the front of p, and returns how many.
// The header is whole once f.have is zero again.
func (f *frameState) takeHeader(p []byte) int {
	n := copy(f.header[f.have:], p)
	if f.have += n; f.have == frameHeader {
		f.have = 0
		f.left = int(binary.BigEndian.Uint32(f.header[:]) >> 8)
		f.data = f.header[3] == typeData
		f.stream = binary.BigEndian.Uint32(f.header[5:]) &^ (1 << 31)
	}
	return n
}

func (f *frameState) padded() bool { return f.data && f.header[4]&flagPadded != 0 }

// isWindowUpdate reports whether p, the next bytes, is one whole WINDOW_UPDATE.
func (f *frameState) isWindowUpdate(p []byte) bool {
	const length = 4
	return f.have == 0 && f.left == 0 && len(p) == frameHeader+length && binary.BigEndian.Uint32(p) == length<<8|typeWindowUpdate
}

// beginsData reports whether p, which begins a frame, begins a DATA frame.
func beginsData(p []byte) bool { return len(p) >= frameHeader && p[3] == typeData }

// dataHeader returns the header of a DATA frame without flags.
func dataHeader(stream uint32, length int) (h [frameHeader]byte) {
	binary.BigEndian.PutUint32(h[:], uint32(length)<<8|typeData)
	binary.BigEndian.PutUint32(h[5:], stream)
	return h
}
