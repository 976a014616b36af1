package chunk

import (
	"bytes"
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/rankmesh/rankmesh/gen/rankmesh/v1"
)

func decode(encoded []byte, cut int) (*Chunk, error) {
	cut = min(cut, len(encoded))
	c := &Chunk{Pieces: [][]byte{encoded[:cut], encoded[cut:]}}
	return c, c.Decode()
}

func TestEncodingIsProtobufWithAnAlignedPayload(t *testing.T) {
	for _, size := range []int{0, 1, 127, 128, 16384, MaxPayload} {
		for callLen := range 40 {
			h := Header{Seq: 7, History: 1 << 63, Total: 1 << 40, Call: bytes.Repeat([]byte{'c'}, callLen)}
			payload := bytes.Repeat([]byte{9}, size)
			head := h.Append(nil, size)
			if (Prefix+len(head))%alignment != 0 {
				t.Fatalf("a header of %d bytes leaves the payload askew", len(head))
			}
			var got pb.Chunk
			if err := proto.Unmarshal(append(head, payload...), &got); err != nil {
				t.Fatal(err)
			}
			if got.GetSequence() != h.Seq || got.GetHistory() != h.History || got.GetTotal() != h.Total ||
				!bytes.Equal(got.GetCall(), h.Call) || !bytes.Equal(got.GetPayload(), payload) {
				t.Fatalf("protobuf reads another chunk for %d bytes and a call of %d", size, callLen)
			}
		}
	}
}

func TestDecodeWhereverThePiecesAreCut(t *testing.T) {
	encoded, err := proto.Marshal(&pb.Chunk{Sequence: 3, History: 4, Total: 5, Call: []byte("call"), Payload: []byte("hello")})
	if err != nil {
		t.Fatal(err)
	}
	for cut := range len(encoded) + 1 {
		c, err := decode(encoded, cut)
		if err != nil {
			t.Fatal(err)
		}
		if got := bytes.Join(c.Pieces, nil); string(got) != "hello" || c.Len != 5 || c.Seq != 3 || c.History != 4 || c.Total != 5 || string(c.Call) != "call" {
			t.Fatalf("cut at %d: got %+v with payload %q", cut, c.Header, got)
		}
	}
}

func TestDecodeRefuses(t *testing.T) {
	good := append((&Header{}).Append(nil, 3), 1, 2, 3)
	for name, encoded := range map[string][]byte{
		"a short payload":    good[:len(good)-1],
		"bytes after it":     append(bytes.Clone(good), 0),
		"a cut header":       good[:5],
		"an endless header":  (&Header{Call: make([]byte, MaxHeader)}).Append(nil, 0),
		"too much payload":   append((&Header{}).Append(nil, MaxPayload+1), make([]byte, MaxPayload+1)...),
		"an impossible kind": {0x0f},
	} {
		if _, err := decode(encoded, 4); err == nil {
			t.Errorf("%s was accepted", name)
		}
	}
}

// FuzzDecode holds the decoder to the protobuf library's reading.
func FuzzDecode(f *testing.F) {
	f.Add(append((&Header{Seq: 1, History: 2, Total: 3, Call: []byte("x")}).Append(nil, 3), 1, 2, 3), uint16(9))
	f.Add([]byte{}, uint16(0))
	f.Add([]byte{0x32, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x01}, uint16(1))
	f.Add([]byte{0x78, 0x01, 0x32, 0x01, 0x00}, uint16(3))
	f.Fuzz(func(t *testing.T, encoded []byte, cut uint16) {
		c, err := decode(encoded, int(cut))
		var want pb.Chunk
		if err != nil || proto.Unmarshal(encoded, &want) != nil {
			return
		}
		if c.Seq != want.GetSequence() || c.History != want.GetHistory() || c.Total != want.GetTotal() || c.Len != len(want.GetPayload()) ||
			!bytes.Equal(c.Call, want.GetCall()) || !bytes.Equal(bytes.Join(c.Pieces, nil), want.GetPayload()) {
			t.Fatalf("got %+v, but protobuf reads %v", c, &want)
		}
	})
}
