#include "base/unicode.h"

#include <string.h>
#include <utf8proc.h>

int32_t utf8_next(const char *bytes, int64_t length, int64_t *at) {
    int32_t character = (unsigned char)bytes[*at];
    int64_t size = character < 0x80
                       ? 1
                       : utf8proc_iterate((const uint8_t *)bytes + *at, length - *at, &character);
    *at += size > 0 ? size : 1;
    return size > 0 ? character : -1;
}

int32_t utf8_previous(const char *bytes, int64_t *at) {
    int64_t end = *at;
    do
        --*at;
    while (*at > 0 && end - *at < 4 && utf8_continues(bytes[*at]));
    return utf8_next(bytes, end, &(int64_t){*at});
}

int64_t utf8_valid_length(const char *bytes, int64_t length) {
    for (int64_t at = 0; at < length;) {
        uint64_t word = UINT64_MAX;
        if (length - at >= 8)
            memcpy(&word, bytes + at, sizeof word);
        if ((word & 0x8080808080808080U) == 0)
            at += 8;
        else if (utf8_next(bytes, length, &at) < 0)
            return at - 1;
    }
    return length;
}

void utf8_append(Text *text, int32_t character) {
    uint8_t bytes[4];
    text_append(text, (const char *)bytes, utf8proc_encode_char(character, bytes));
}

bool unicode_is_space(int32_t character) {
    if (character < 0x80)
        return character == ' ' || (character >= '\t' && character <= '\r');
    utf8proc_category_t category = utf8proc_category(character);
    return character == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
           category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}
