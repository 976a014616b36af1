package launch

import (
	"strings"
	"testing"
)

func TestOutputOfTwoRanks(t *testing.T) {
	long := strings.Repeat("x", maxLine)
	// A write begins with the number of its rank.
	for name, c := range map[string]struct {
		writes     []string
		want, last string // before the streams end, and then
	}{
		"whole lines":       {[]string{"0a", "1z\n", "0b\nc\r\n\nd"}, "1 z\n0 ab\n0 c\r\n0 \n", "0 d\n"},
		"a long line":       {[]string{"0" + long, "0y\n"}, "0 " + long + "\n0 y\n", ""},
		"a bar":             {[]string{"0\r1%", "0\r2", "0%"}, "\r0 1%\r0 2%", "\n"},
		"a trailing return": {[]string{"01%\r", "02%\r", "0\n", "0a"}, "0 1%\r0 2%\r\n", "0 a\n"},
		"a bar and a line":  {[]string{"0\r1%", "1z\n", "0\r2%\n"}, "\r0 1%\n1 z\n0 2%\n", ""},
		"two bars":          {[]string{"0\r1%", "1\r5%", "0!", "1\n"}, "\r0 1%\n\r1 5%\n0 !", "\n"},
		"a split CRLF":      {[]string{"0a\r", "1z\n", "0\n\n"}, "0 a\r\n1 z\n0 \n", ""},
	} {
		var got strings.Builder
		out := &console{}
		ranks := []*lineWriter{{console: out, to: &got, prefix: "0 "}, {console: out, to: &got, prefix: "1 "}}
		for _, text := range c.writes {
			_, _ = ranks[text[0]-'0'].Write([]byte(text[1:]))
		}
		before := got.String()
		ranks[0].flush()
		ranks[1].flush()
		if before != c.want || got.String() != c.want+c.last {
			t.Errorf("%s: got %.60q and then %q", name, before, got.String()[len(before):])
		}
	}
}
